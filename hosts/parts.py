"""The chain and the owner's IPFS node as services of their own, as in docker-compose."""

import logging
import socket
import time
from collections.abc import Callable
from pathlib import Path

from ..common.files import write
from ..ledger.endpoint import serve
from ..ledger.local import local_chain
from ..network import programs
from ..storage.blobs import Blobs
from ..storage.local import Swarm, local_kubo, new_swarm_key
from .vigil import BEAT_S, persist

log = logging.getLogger(__name__)


def run_chain(home: Path, listen: tuple[str, int]) -> None:
    def session() -> None:
        with local_chain(programs.anvil(), home / "chain", home / "anvil.log") as chain, serve(chain, *listen):
            _stay(home, listen, lambda: chain.anvil.call("eth_blockNumber"))

    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    persist(session)


def run_ipfs(home: Path, listen: tuple[str, int], swarm_port: int, swarm_key: Path) -> None:
    def session() -> None:
        swarm, api = Swarm(swarm_key.read_text(), "0.0.0.0", swarm_port), (socket.gethostbyname(listen[0]), listen[1])
        with local_kubo(programs.kubo(), home / "ipfs", home / "kubo.log", swarm, api) as url:
            _stay(home, listen, Blobs(url).node_id)

    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not swarm_key.exists():
        write(swarm_key, new_swarm_key().encode())
    persist(session)


def _stay(home: Path, listen: tuple[str, int], probe: Callable[[], object]) -> None:
    """Until the probe raises, because the program has died."""
    log.info("listening on %s:%d", *listen)
    while True:
        probe()
        (home / "alive").touch()
        time.sleep(BEAT_S)
