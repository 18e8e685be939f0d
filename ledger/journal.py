"""The local chain's write-ahead journal. It is the chain's lasting form: replaying it rebuilds every block."""

import mmap
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from ..common.errors import FedledgerError
from ..common.files import Document, Unreadable, write


class Entry(Document):
    """One block: a signed transaction, or a grant of funds to new accounts."""

    what = "the local chain's journal"
    time: int
    method: Literal["eth_sendRawTransaction", "anvil_setBalance"]
    calls: list[list[str]]
    checksum: int = 0

    def summed(self) -> "Entry":
        """A changed digit would otherwise give another chain at replay."""
        words = (str(self.time), self.method, *(word for call in self.calls for word in call))
        return self.model_copy(update={"checksum": zlib.crc32(" ".join(words).encode())})


class Journal:
    def __init__(self, path: Path) -> None:
        if not path.exists():
            write(path, b"")
        self._path = path
        self._size = 0
        if path.stat().st_size:
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                # A last line without its end was cut short by a crash, and so was never mined.
                self._size = content.rfind(b"\n") + 1

    @property
    def size(self) -> int:
        return self._size

    def entries(self, offset: int) -> Iterator[tuple[Entry, int]]:
        """Each from `offset` on, and where it ends."""
        with self._path.open("rb") as file:
            file.seek(offset)
            while file.tell() < self._size:
                if (entry := Entry.decode(file.readline())) != entry.summed():
                    problem = "a line does not match its checksum"
                    raise Unreadable(f"{self._path} is damaged: {problem}. Restore it from a backup.")
                yield entry, file.tell()

    def append(self, entry: Entry) -> None:
        """On return the entry is on disk."""
        line = entry.summed().encode() + b"\n"
        try:
            with self._path.open("r+b") as file:
                file.truncate(file.seek(self._size))  # First, or a kill could leave the end of a line that had failed.
                file.write(line)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise FedledgerError(f"the local chain cannot write its journal {self._path}: {error.strerror}") from None
        self._size += len(line)
