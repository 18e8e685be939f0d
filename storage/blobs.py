"""Files on IPFS. Every read is bounded in size and time, and verified against its CID.

Files are read block by block, not with `cat`. A peer chooses the CID, and can make `cat` fail in many ways that look
like a failing node. A block is there or it is not.
"""

import time
from collections.abc import Iterator, Sequence

from ..common.cid import CHUNK_BYTES, LEAF, MAX_LINKS, NODE, children_of, cid_of, from_bytes, name_of, to_bytes
from ..common.errors import FedledgerError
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
_ADD_TIMEOUT_S = 120
_ANSWER_BYTES = 4096
_PINS = 100  # In one call.
_NOT_FOUND = ("ipld: could not find", "context deadline exceeded")


class Unavailable(FedledgerError):
    """The node works, and cannot give this file."""


class Missing(Unavailable):
    """The file was not found in time, or the CID does not name a plain file of our kind."""


class TooLarge(Unavailable):
    """The file is longer than the reader allows."""


class Corrupt(Unavailable):
    """The bytes that came back do not match the CID."""


class Blobs:
    """The files of the Kubo node whose API is at `address`, a URL or a multiaddr. Threads may share one."""

    def __init__(self, address: str) -> None:
        self._rpc = Rpc(address)

    def close(self) -> None:
        self._rpc.close_session()

    def add(self, data: bytes) -> str:
        """Store and pin a file, and return its CID."""
        cid = cid_of(data)
        upload = Upload(data, boundary=cid)  # No file holds its own hash.
        _expect(cid, self._rpc.call("add", _ADD_OPTIONS.items(), _ANSWER_BYTES, _ADD_TIMEOUT_S, upload))
        return cid

    def get(self, cid: str, max_bytes: int, timeout_s: float = 10) -> bytes:
        """The file that `cid` names. A node that hangs takes up to a second more than `timeout_s` to be called down."""
        root = _parse(cid)
        data = b"".join(self._leaves(root, max_bytes, time.monotonic() + timeout_s))
        if root.startswith(NODE) and cid_of(data) != cid:
            raise _foreign(cid)
        return data

    def pin(self, *cids: str, timeout_s: float = 30) -> None:
        """Keep files on this node. Call `get` first: Kubo pins a file of any size or kind."""
        for cid in cids:
            _parse(cid)
        for start in range(0, len(cids), _PINS):
            some = cids[start : start + _PINS]
            _expect(some[-1], self._look_up("pin/add", some, _ANSWER_BYTES * len(some), timeout_s))

    def _leaves(self, root: bytes, max_bytes: int, deadline: float) -> Iterator[bytes]:
        cid = from_bytes(root)
        pending = [root]
        size = 0
        for _ in range(2 * (max_bytes // CHUNK_BYTES + 2)):  # More blocks than a file of our kind and that size has.
            name = pending.pop()
            kind = name[: len(LEAF)]
            if kind not in (LEAF, NODE):
                break
            block = self._look_up("block/get", [from_bytes(name)], CHUNK_BYTES, deadline - time.monotonic())
            size += len(block) if kind == LEAF else 0
            if size > max_bytes:
                raise TooLarge(f"{cid} is longer than {max_bytes:,} bytes.")
            if len(block) > CHUNK_BYTES:
                break
            if name_of(block, kind) != name:
                raise Corrupt(f"The bytes that IPFS holds for {cid} do not match it.")
            if kind == LEAF:
                yield block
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


def _parse(cid: str) -> bytes:
    try:
        name = to_bytes(cid)
    except ValueError:
        raise _foreign(cid) from None
    if not name.startswith((LEAF, NODE)):
        raise _foreign(cid)
    return name


def _foreign(cid: str) -> Missing:
    return Missing(f"{cid} does not name a plain file, stored as fedledger stores them.")


def _expect(cid: str, answer: bytes) -> None:
    if f'"{cid}"'.encode() not in answer:
        raise StorageDown(f"The IPFS node was asked to keep {cid}, and answered {answer[:200]!r}.")
