"""The chain and the IPFS node of a run's folder: for the run itself, and for queries during or after it."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..common.errors import BadInput
from ..ledger.endpoint import serve
from ..ledger.local import LocalChain, local_chain
from ..node.queries import Ledger, connect
from ..storage.local import local_kubo
from . import programs
from .home import Home


@dataclass(frozen=True)
class Services:
    chain: LocalChain
    rpc: str
    ipfs: str


@contextmanager
def services(home: Home, ipfs: bool = True) -> Iterator[Services]:
    """Start both side by side. The caller must hold the folder."""
    anvil = local_chain(programs.anvil(), home.path / "chain", home.log("anvil"))
    with ExitStack() as stack:
        with ThreadPoolExecutor() as pool:
            kubo = pool.submit(stack.enter_context, _kubo(home)) if ipfs else None
            chain = stack.enter_context(anvil)
            url = kubo.result() if kubo else ""
        yield Services(chain, stack.enter_context(serve(chain)), url)


def _kubo(home: Home) -> AbstractContextManager[str]:
    return local_kubo(programs.kubo(), home.path / "ipfs", home.log("kubo"))


@contextmanager
def reopen(home: Home, ipfs: bool = True) -> Iterator[tuple[str, str, str]]:
    """The chain's URL, the contract's address and Kubo's URL: a live run's, or started for the block."""
    with home.hold() as live, ExitStack() as stack:
        if (contract := home.manifest.contract) is None:
            raise BadInput(f"the run in {home.path} has no contract yet. Let `fedledger run` go on for a moment.")
        where = live or stack.enter_context(services(home, ipfs))
        yield where.rpc, contract, where.ipfs


@contextmanager
def open_ledger(home: str | Path | None = None) -> Iterator[Ledger]:
    """The ledger of the run in a folder, or of the latest run, whether it is going on or over."""
    with reopen(Home.existing(home)) as where:
        yield connect(*where)
