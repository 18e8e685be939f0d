"""Files on IPFS. Every read is bounded in size and time, and verified against its CID.

Files are read block by block, not with `cat`. A peer chooses the CID, and can make `cat` fail in many ways that look
like a failing node. A block is there or it is not.
"""

import io
import json
import re
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

from ..common.access import Access
from ..common.cid import CHUNK_BYTES, LEAF, MAX_LINKS, NODE, children_of, cid_of, from_bytes, name_of, root_of, to_bytes
from ..common.errors import FedledgerError
from .links import Links
from .rpc import Refused, Rpc, StorageDown, Upload

__all__ = ["Blobs", "Corrupt", "Missing", "StorageDown", "TooLarge", "Unavailable"]

_ADD_OPTIONS = {
    "cid-version": "1",
    "hash": "sha2-256",
    "raw-leaves": "true",
    "chunker": f"size-{CHUNK_BYTES}",
    "max-file-links": str(MAX_LINKS),
    "trickle": "false",
    "pin": "true",
    "progress": "false",
}
_PUT_OPTIONS = {"cid-codec": "raw", "mhtype": "sha2-256", "pin": "true"}
_ADD_TIMEOUT_S = 120  # And a second for each megabyte.
_SWEEP_TIMEOUT_S = 600
_LISTING_BYTES = 2**29  # Of some five million pins.
_ANSWER_BYTES = 4096
_PINS = 100  # In one call.
_RECURSIVE = ("type", "recursive")
NOT_FOUND = "ipld: could not find"
_NOT_FOUND = (NOT_FOUND, "context deadline exceeded")


class Unavailable(FedledgerError):
    """The node works, and cannot give this file."""


class Missing(Unavailable):
    """The file was not found in time, or the CID does not name a plain file of our kind."""


class TooLarge(Unavailable):
    """The file is longer than the reader allows."""


class Corrupt(Unavailable):
    """The bytes that came back do not match the CID."""


class Blobs:
    """The files of the Kubo node whose API is at `address`, a URL or a multiaddr. Threads may share one.

    With `access`, the address is a gateway's, which serves only `add` and `get`. With `pinning`, each file that is
    read is pinned, so that a node which fetches from a swarm holds nothing of use without a pin.
    """

    def __init__(self, address: str, access: Access | None = None, *, pinning: bool = False) -> None:
        self._rpc = Rpc(address, access)
        self._remote, self._pinning = access is not None, pinning
        self._links = Links(self._rpc)
        self._healing = threading.Lock()
        self._unpinned: dict[str, list[str]] = {}  # For each dropped block, the files to pin again when it is back.

    def close(self) -> None:
        self._rpc.close()

    def node_id(self) -> str:
        return json.loads(self._rpc.call("id", [], CHUNK_BYTES, 10))["ID"]

    def connect(self, host: str, port: int, node_id: str) -> bool:
        """Whether another node of the swarm answers, after dialling it if need be. Call it every few seconds."""
        return self._links.keep(host, port, node_id)

    def add(self, data: bytes) -> str:
        """Store and pin a file, and return its CID."""
        cid = cid_of(data)
        upload = Upload(data, boundary=cid)  # No file holds its own hash.
        one_block = len(data) <= CHUNK_BYTES and not self._remote  # For which `add` takes twice as long.
        command, options = ("block/put", _PUT_OPTIONS) if one_block else ("add", _ADD_OPTIONS)
        _expect(cid, self._rpc.call(command, options.items(), _ANSWER_BYTES, _ADD_TIMEOUT_S + len(data) / 1e6, upload))
        return cid

    def get(self, cid: str, max_bytes: int, timeout_s: float = 10) -> bytes:
        """The file that `cid` names. A node that hangs takes up to a second more than `timeout_s` to be called down.

        Through a gateway each block has `timeout_s`, so that a slow line or a limit on rate never looks like a loss.
        """
        root, file, leaves = _parse(cid), io.BytesIO(), list[tuple[bytes, int]]()
        for name, block in self._leaves(root, max_bytes, timeout_s):
            if leaves and (leaves[-1][1] < CHUNK_BYTES or not block):
                raise _foreign(cid)
            if leaves:
                file.write(block)
            else:  # It borrows the first block, so a small file is never copied.
                (file := io.BytesIO(block)).seek(0, io.SEEK_END)
            leaves.append((name, len(block)))
        if not leaves or root_of(leaves) != cid:
            raise _foreign(cid)
        if self._pinning:
            self.pin(cid)
        return file.getvalue()  # It hands over its buffer, and makes no copy.

    def pin(self, *cids: str, timeout_s: float = 30) -> None:
        """Keep files on this node. Call `get` first: Kubo pins a file of any size or kind."""
        for cid in cids:
            _parse(cid)
        for some in _batches(cids):
            if not self._are_pinned(some):  # To pin again, Kubo would read the file and sync its disk six times.
                _expect(some[-1], self._look_up("pin/add", some, _ANSWER_BYTES * len(some), timeout_s))

    def pinned(self) -> set[str]:
        listing = self._rpc.call("pin/ls", [_RECURSIVE, ("stream", "true")], _LISTING_BYTES, _SWEEP_TIMEOUT_S)
        return {cid.decode() for cid in re.findall(rb'"Cid":"(\w+)"', listing)}

    def unpin(self, *cids: str) -> None:
        """Each must be pinned, and named once."""
        for some in _batches(cids):
            self._look_up("pin/rm", some, _ANSWER_BYTES * len(some), _SWEEP_TIMEOUT_S)

    def collect(self) -> None:
        """Delete every block that no pin holds. That takes time for each pin, and `add` waits meanwhile."""
        self._rpc.call("repo/gc", [("silent", "true")], _ANSWER_BYTES, _SWEEP_TIMEOUT_S)

    def block(self, cid: str, timeout_s: float) -> bytes:
        """One block, for a reader who will verify it. A damaged one is first replaced from the swarm, if it can be."""
        return self._checked(_parse(cid), timeout_s)[0]

    def _checked(self, name: bytes, timeout_s: float) -> tuple[bytes, bool]:
        """A block, and whether it is damaged."""
        cid, deadline = from_bytes(name), time.monotonic() + timeout_s
        block = self._read(cid, deadline)
        if (damaged := _damaged(block, name)) and not self._remote:
            with suppress(Missing, Refused):
                block = self._heal(cid, deadline) or block
                damaged = _damaged(block, name)
        if not damaged and (files := self._unpinned.pop(cid, None)):
            try:
                self.pin(*files, timeout_s=deadline - time.monotonic())
            except (Missing, Refused):
                self._unpinned[cid] = files
        return block, damaged

    def _are_pinned(self, cids: Sequence[str]) -> bool:
        try:
            self._rpc.call("pin/ls", [_RECURSIVE, *(("arg", cid) for cid in cids)], _ANSWER_BYTES * len(cids), 30)
        except Refused:
            return False
        return True

    def _read(self, cid: str, deadline: float) -> bytes:
        if (block := self._rpc.held(cid, deadline - time.monotonic())) is not None:
            return block
        return self._look_up("block/get", [cid], CHUNK_BYTES, deadline - time.monotonic())

    def _heal(self, cid: str, deadline: float) -> bytes | None:
        """Kubo asks other nodes only for a block that it lacks. With nobody to ask, nothing is dropped."""
        if not self._links.any_open() or not self._healing.acquire(timeout=max(0, deadline - time.monotonic())):
            return None
        try:
            if _damaged(self._read(cid, deadline), to_bytes(cid)):  # Another thread may have healed it.
                self._drop(cid, deadline)
        finally:
            self._healing.release()
        return self._read(cid, deadline)

    def _drop(self, cid: str, deadline: float) -> None:
        """Remove a block, and first each pin that Kubo says is holding it."""
        holder = cid  # Its own pin goes first: to look for others Kubo would read the damaged block.
        while True:
            with suppress(Refused):  # It has no such pin.
                self._look_up("pin/rm", [holder], _ANSWER_BYTES, deadline - time.monotonic())
                self._unpinned.setdefault(cid, []).append(holder)
            answer = self._look_up("block/rm", [cid], _ANSWER_BYTES, deadline - time.monotonic())
            if not (held := re.search(r"pinned via (\w+)", answer.decode(errors="replace"))) or held[1] == holder:
                return
            holder = held[1]

    def _leaves(self, root: bytes, max_bytes: int, timeout_s: float) -> Iterator[tuple[bytes, bytes]]:
        deadline = time.monotonic() + timeout_s
        cid = from_bytes(root)
        pending = [root]
        size = 0
        for _ in range(2 * (max_bytes // CHUNK_BYTES + 2)):  # More blocks than a file of our kind and that size has.
            name = pending.pop()
            kind = name[: len(LEAF)]
            if kind not in (LEAF, NODE):
                break
            block, damaged = self._checked(name, timeout_s if self._remote else deadline - time.monotonic())
            size += len(block) if kind == LEAF else 0
            if size > max_bytes:
                raise TooLarge(f"{cid} is longer than {max_bytes:,} bytes.")
            if len(block) > CHUNK_BYTES:
                break
            if damaged:
                raise Corrupt(f"The bytes that IPFS holds for {cid} do not match it.")
            if kind == LEAF:
                yield name, block
            else:
                pending += reversed(children_of(block)[:MAX_LINKS])
            if not pending:
                return
        raise _foreign(cid)

    def _look_up(self, command: str, cids: Sequence[str], max_bytes: int, timeout_s: float) -> bytes:
        try:
            if timeout_s > 0:
                return self._rpc.call(command, [("arg", cid) for cid in cids], max_bytes, timeout_s)
        except Refused as error:
            if not any(words in str(error) for words in _NOT_FOUND):
                raise
        raise Missing(f"{' or '.join(cids)} was not found on IPFS.")


def _batches(cids: Sequence[str]) -> Iterator[Sequence[str]]:
    return (cids[start : start + _PINS] for start in range(0, len(cids), _PINS))


def _parse(cid: str) -> bytes:
    try:
        name = to_bytes(cid)
    except ValueError:
        raise _foreign(cid) from None
    if not name.startswith((LEAF, NODE)):
        raise _foreign(cid)
    return name


def _damaged(block: bytes, name: bytes) -> bool:
    """A block that is too long was not read to its end, so its hash says nothing."""
    return len(block) <= CHUNK_BYTES and name_of(block, name[: len(LEAF)]) != name


def _foreign(cid: str) -> Missing:
    return Missing(f"{cid} does not name a plain file, stored as fedledger stores them.")


def _expect(cid: str, answer: bytes) -> None:
    if f'"{cid}"'.encode() not in answer:
        raise StorageDown(f"The IPFS node was asked to keep {cid}, and answered {answer[:200]!r}.")
