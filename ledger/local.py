"""A chain on this machine: Anvil, made durable.

Anvil keeps its state in memory. So every transaction goes into a journal before it is mined, and a receipt that anyone
has seen survives any crash. Anvil would also keep every block in memory. So those go into an archive, and now and then
its state is saved there and is all that it goes on with. A start replays only what came after that.
"""

import gzip
import re
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from pydantic_core import from_json, to_json

from ..common.child import Child, tethered
from ..common.errors import FedledgerError
from .archive import Archive, Json
from .journal import Entry, Journal
from .reading import archived
from .rpc import ChainDown, Refused, Rpc

GRANT_WEI = 10**30
SAVE_EVERY = 500
"""In blocks."""

_OPTIONS = (
    *("--host", "127.0.0.1", "--port", "0", "--no-cors", "--accounts", "0", "--no-mining", "--no-request-size-limit"),
    *("--prune-history", "--transaction-block-keeper", "1"),
    # The journal replays to the same chain only under the same rules. Those after Cancun put block hashes into the
    # state, and Anvil hashes the whole state for every block.
    *("--chain-id", "31337", "--hardfork", "cancun", "--timestamp", "0", "--gas-limit", "30000000"),
)


class LocalChain:
    def __init__(self, child: Child, port: int, journal: Journal, archive: Archive) -> None:
        self._child, self._journal, self._archive = child, journal, archive
        self.anvil = Rpc(f"http://127.0.0.1:{port}")
        self._lock = threading.Condition()
        self._closed, self._time, self._covered = False, 0, 0
        self.anvil.call("anvil_setLoggingEnabled", False)
        if archive.head < 0:
            archive.add(self.anvil.call("eth_getBlockByNumber", "0x0", True), None)
            self._save(0)
        self._resume(saving=True)

    def fund(self, addresses: Sequence[str], amount_wei: int) -> None:
        self._record("anvil_setBalance", [[address, hex(amount_wei)] for address in addresses])

    def grant(self, address: str) -> bool:
        """Give a new chain's first caller all the money that it will need, and say whether this was the first."""
        with self._lock:
            if first := self._journal.size == 0:
                self.fund([address], GRANT_WEI)
        return first

    def send(self, raw: str) -> Json:
        """Mine a signed transaction, and return its receipt."""
        if receipt := self._record("eth_sendRawTransaction", [[raw]]):
            return receipt
        raise Refused("the transaction was not mined")

    def read(self, method: str, params: list[Any]) -> bytes:
        """The result, as JSON."""
        with self._lock:
            self._check()
            return archived(self._archive, method, params) or to_json(self.anvil.call(method, *params))

    def follow(self, address: str, first: int) -> Iterator[bytes]:
        """A contract's logs from block `first` on, as a JSON list for each block, for as long as the chain runs."""
        while True:
            with self._lock:
                self._check()
                if self._archive.head < first:
                    self._lock.wait(1)
                    continue
                logs, first = self._archive.logs(first, first, [address]), first + 1
            yield logs

    def close(self) -> None:
        with self._lock, suppress(FedledgerError):  # The journal has it all.
            closed, self._closed = self._closed, True
            self._lock.notify_all()
            if not closed and self._journal.size > self._covered:
                self._save(self._journal.size)

    def _check(self) -> None:
        if self._closed:
            raise ChainDown("the local chain has stopped.")
        if self._child.process.poll() is not None:
            raise ChainDown(f"no EVM node answers at {self.anvil.url} (Anvil has stopped).")

    def _record(self, method: Any, calls: list[list[str]]) -> Json | None:
        with self._lock:
            self._check()
            entry = Entry(time=max(self._time, int(time.time())), method=method, calls=calls)
            try:
                self._offer(entry)
                self._journal.append(entry)
            except BaseException:  # Nothing of it is on disk, so nothing may stay in Anvil.
                with self._or_stop():
                    if method == "eth_sendRawTransaction":
                        self.anvil.call("anvil_dropAllTransactions")
                    else:
                        self._resume(saving=False)
                raise
            with self._or_stop():
                receipt = self._mine(entry)
                if self._archive.head % SAVE_EVERY == 0:
                    with suppress(FedledgerError):  # Such as a full disk. What is not saved is replayed.
                        self._save(self._journal.size)
                    self._resume(saving=False)
            self._lock.notify_all()
            return receipt

    @contextmanager
    def _or_stop(self) -> Iterator[None]:
        """After a failure here, Anvil could go on to blocks that no replay gives."""
        try:
            yield
        except BaseException as error:
            self._closed = True
            self._child.process.kill()
            raise ChainDown(f"the local chain has stopped: {error}") if isinstance(error, Refused) else error from None

    def _offer(self, entry: Entry) -> None:
        """Have Anvil check an entry, and hold it for the next block."""
        *_, pool = self.anvil.batch([*((entry.method, call) for call in entry.calls), ("txpool_status", [])])
        # Asked again, since the batch need not have run in order.
        lacking = entry.method == "eth_sendRawTransaction" and pool["pending"] == "0x0"
        if lacking and self.anvil.call("txpool_status")["pending"] == "0x0":
            raise Refused("the transaction's nonce is too high")  # It would take room in the journal, and never pay.

    def _mine(self, entry: Entry) -> Json | None:
        [block], receipt = self.anvil.call("evm_mine_detailed", entry.time), None
        self._time = entry.time
        if block["transactions"]:
            receipt = self.anvil.call("eth_getTransactionReceipt", block["transactions"][0]["hash"])
        else:
            self.anvil.call("anvil_dropAllTransactions")
        self._archive.add(block, receipt)
        return receipt

    def _save(self, covered: int) -> None:
        state = from_json(gzip.decompress(bytes.fromhex(self.anvil.call("anvil_dumpState")[2:])))
        last = max(state["blocks"], key=lambda block: int(block["header"]["number"], 16))
        self._archive.save(covered, to_json(state | {"blocks": [last]}))
        self._covered = covered

    def _resume(self, saving: bool) -> None:
        """Bring Anvil to the journal's end, from the saved state."""
        for entry, end in self._journal.entries(self._load()):
            self._offer(entry)
            self._mine(entry)
            if saving and self._archive.head % SAVE_EVERY == 0:
                self._save(end)
                self._load()
        self._time = max(self._time, int(time.time()))
        self.anvil.call("evm_setTime", self._time)  # Gas estimates go by this clock.

    def _load(self) -> int:
        """Leave Anvil with nothing but the saved state, and say how much of the journal that covers."""
        saved, last = self._archive.rewind(), self._archive.find("number", self._archive.head)
        assert saved and last
        self._covered, self._time = saved[0], int(last[0]["timestamp"], 16)
        self.anvil.call("anvil_reset")
        self.anvil.call("anvil_loadState", "0x" + saved[1].hex())
        return self._covered


@contextmanager
def local_chain(program: Path, folder: Path, log: Path) -> Iterator[LocalChain]:
    """Run the chain that `folder` holds, or a new one."""
    folder.mkdir(exist_ok=True)
    journal = Journal(folder / "journal.jsonl")
    with tethered("Anvil", [program, *_OPTIONS], log) as anvil, closing(Archive(folder / "archive.sqlite")) as archive:
        if (saved := archive.rewind()) and saved[0] > journal.size:
            raise FedledgerError(
                f"{folder}/journal.jsonl has lost its end: restore it from a backup. To go on from an older one, and "
                "lose the later blocks, delete archive.sqlite beside it."
            )
        port = anvil.wait_for(lambda: re.search(rb"Listening on 127\.0\.0\.1:(\d+)\s", log.read_bytes()))[1]
        with closing(LocalChain(anvil, int(port), journal, archive)) as chain:
            yield chain
