"""A chain on this machine: Anvil, made durable.

Anvil keeps its state in memory. So every transaction goes into a journal before Anvil sees it, and a receipt that
anyone has seen survives any crash. A snapshot from the last clean stop only saves the time of replaying.
"""

import gzip
import re
import threading
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..common.child import Child, tethered
from ..common.errors import FedledgerError
from ..common.files import write
from .journal import Entry, Journal
from .rpc import ChainDown, Refused, Rpc

GRANT_WEI = 10**30

_OPTIONS = (
    *("--host", "127.0.0.1", "--port", "0", "--no-cors", "--accounts", "0", "--no-mining", "--prune-history"),
    # The journal replays to the same chain only under the same rules.
    *("--chain-id", "31337", "--hardfork", "prague", "--timestamp", "0", "--gas-limit", "30000000"),
)


class LocalChain:
    def __init__(self, child: Child, port: int, journal: Journal, replay_from: int) -> None:
        self._child = child
        self.anvil = Rpc(f"http://127.0.0.1:{port}")
        self.websocket_url = f"ws://127.0.0.1:{port}"
        self._journal = journal
        self._lock = threading.RLock()
        self._closed = False
        self._time = int(self.anvil.call("eth_getBlockByNumber", "latest", False)["timestamp"], 16)
        for entry in journal.entries(replay_from):
            with suppress(Refused):  # As it was the first time.
                self._mine(entry)
        self.anvil.call("evm_setTime", max(self._time, int(time.time())))  # Gas estimates go by this clock.

    def fund(self, addresses: Sequence[str], amount_wei: int) -> None:
        self._record("anvil_setBalance", [[address, hex(amount_wei)] for address in addresses])

    def grant(self, address: str) -> bool:
        """Give a new chain's first caller all the money that it will need, and say whether this was the first."""
        with self._lock:
            if first := self._journal.size == 0:
                self.fund([address], GRANT_WEI)
        return first

    def read(self, method: str, *params: Any) -> Any:
        """Anvil keeps no earlier state, so it refuses a read of the latest that a new block overtakes."""
        try:
            return self.anvil.call(method, *params)
        except Refused as refusal:
            if "BlockOutOfRange" not in str(refusal):
                raise
        with self._lock:
            return self.anvil.call(method, *params)

    def send(self, raw: str) -> str:
        """Mine a signed transaction, and return its hash."""
        return self._record("eth_sendRawTransaction", [[raw]])

    def close(self, folder: Path, covered: int) -> None:
        """Take no more transactions, and write a snapshot in place of one that covers less."""
        with self._lock:
            self._closed = True
        if self._journal.size > covered:
            state = gzip.decompress(bytes.fromhex(self.anvil.call("anvil_dumpState")[2:]))
            write(path := folder / _snapshot_name(self._journal.size, state), state)
            for older in set(folder.glob("snapshot-*.json")) - {path}:
                older.unlink()

    def _record(self, method: Any, calls: list[list[str]]) -> Any:
        with self._lock:
            if self._closed:
                raise ChainDown("the local chain has stopped.")
            entry = Entry(time=max(self._time, int(time.time())), method=method, calls=calls)
            size = self._journal.size
            self._journal.append(entry)
            try:
                return self._mine(entry)
            except Refused:
                if len(calls) == 1:  # Nothing has changed, and refusals must not fill the disk.
                    self._journal.cut(size)
                raise
            except ChainDown:
                self._child.process.kill()  # It may lack this entry, and must not go on to blocks that no replay gives.
                raise

    def _mine(self, entry: Entry) -> Any:
        replies = [self.anvil.call(entry.method, *call) for call in entry.calls]
        if entry.method == "eth_sendRawTransaction" and not int(self.anvil.call("txpool_status")["pending"], 16):
            self.anvil.call("anvil_dropAllTransactions")  # It would take room in the journal, and never pay.
            raise Refused("the transaction's nonce is too high")
        self.anvil.call("evm_mine", entry.time)
        self._time = entry.time
        return replies[0]


@contextmanager
def local_chain(program: Path, folder: Path, log: Path) -> Iterator[LocalChain]:
    """Run the chain that `folder` holds, or a new one."""
    folder.mkdir(exist_ok=True)
    journal = Journal(folder / "journal.jsonl")
    snapshots = {int(path.stem.split("-")[1]): path for path in folder.glob("snapshot-*.json")}
    if (covered := max(snapshots, default=0)) > journal.size:
        raise FedledgerError(f"{folder}/journal.jsonl has lost its end: restore it from a backup.")
    if covered and snapshots[covered].name != _snapshot_name(covered, snapshots[covered].read_bytes()):
        snapshots[covered].unlink()
        covered = 0
    options = (*_OPTIONS, "--load-state", snapshots[covered]) if covered else _OPTIONS
    with tethered("Anvil", [program, *options], log) as anvil:
        port = anvil.wait_for(lambda: re.search(rb"Listening on 127\.0\.0\.1:(\d+)\s", log.read_bytes()))[1]
        chain = LocalChain(anvil, int(port), journal, covered)
        try:
            yield chain
        finally:
            with suppress(FedledgerError, OSError):  # The journal has it all.
                chain.close(folder, covered)


def _snapshot_name(covered: int, state: bytes) -> str:
    """With the part of the journal that it covers, and a checksum."""
    return f"snapshot-{covered}-{zlib.crc32(state):08x}.json"
