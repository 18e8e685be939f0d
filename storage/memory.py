"""Files in one process's memory, for a federation that lives in that process."""

from itertools import count

from ..common.cid import cid_of
from .blobs import Blobs, Missing, TooLarge


class MemoryBlobs(Blobs):
    """A file is named by its place in the order of arrival, and not by its hash.

    Sealing is random, and gas depends on a CID's bytes. So only these names let gas repeat.
    """

    def __init__(self) -> None:
        self._files: dict[str, bytes] = {}
        self._names: dict[bytes, str] = {}
        self._places = count()

    def add(self, data: bytes) -> str:
        if data not in self._names:
            self._names[data] = cid = cid_of(b"%d" % next(self._places))
            self._files[cid] = data
        return self._names[data]

    def get(self, cid: str, max_bytes: int, timeout_s: float = 10) -> bytes:
        if cid not in self._files:
            raise Missing(f"{cid} was not found.")
        if len(self._files[cid]) > max_bytes:
            raise TooLarge(f"{cid} is longer than {max_bytes:,} bytes.")
        return self._files[cid]

    def forget(self, *cids: str) -> None:
        for cid in self._files.keys() & cids:
            del self._names[self._files.pop(cid)]
