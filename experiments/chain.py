"""The Anvil of one worker. It keeps nothing on disk, and goes back to its first block for each run."""

import atexit
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from ..common.child import tethered
from ..ledger.rpc import ChainDown, Rpc
from ..ledger.wallet import Receipt
from ..network import programs

_OPTIONS = (
    *("--host", "127.0.0.1", "--port", "0", "--no-cors", "--accounts", "0", "--prune-history"),
    *("--chain-id", "31337", "--hardfork", "cancun", "--gas-limit", "30000000"),
)


class Chain(Rpc):
    """Mines each transaction at once, as the local chain does, and keeps its receipt, which saves asking for logs."""

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self.is_local = True
        self.receipts: list[Receipt] = []

    def call(self, method: str, *params: Any) -> Any:
        result = super().call(method, *params)
        if method == "eth_sendRawTransactionSync":
            self.receipts.append(result)
        return result


@contextmanager
def empty_chain() -> Iterator[Chain]:
    url, stack = _anvil()
    try:
        chain = Chain(url)
        snapshot = chain.call("evm_snapshot")
        try:
            yield chain
        finally:
            chain.call("evm_revert", snapshot)
    except ChainDown:
        _anvil.cache_clear()  # The next run gets a new one.
        stack.close()
        raise


def anvil_version() -> str:
    return Rpc(_anvil()[0]).call("web3_clientVersion").partition("/v")[2]


@cache
def _anvil() -> tuple[str, ExitStack]:
    atexit.register((stack := ExitStack()).close)
    with tempfile.TemporaryDirectory() as folder:  # Gone at once, since a worker may end by being killed.
        log = Path(folder, "anvil.log")
        anvil = stack.enter_context(tethered("Anvil", [programs.anvil(), *_OPTIONS], log))
        port = anvil.wait_for(lambda: re.search(rb"Listening on 127\.0\.0\.1:(\d+)\s", log.read_bytes()))[1]
    Rpc(url := f"http://127.0.0.1:{int(port)}").call("anvil_setLoggingEnabled", False)
    return url, stack
