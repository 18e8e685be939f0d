"""The local chain's write-ahead journal. It is the chain's lasting form: replaying it rebuilds every block."""

import os
import zlib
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
        """A changed digit would otherwise be refused in silence at replay, and all that followed with it."""
        words = (str(self.time), self.method, *(word for call in self.calls for word in call))
        return self.model_copy(update={"checksum": zlib.crc32(" ".join(words).encode())})


class Journal:
    def __init__(self, path: Path) -> None:
        if not path.exists():
            write(path, b"")
        self._path = path
        # A last line without its end was cut short by a crash, and so was never sent to the chain.
        self._size = path.read_bytes().rfind(b"\n") + 1

    @property
    def size(self) -> int:
        return self._size

    def entries(self, offset: int) -> list[Entry]:
        entries = [Entry.decode(line) for line in self._path.read_bytes()[offset : self._size].splitlines()]
        if any(entry != entry.summed() for entry in entries):
            raise Unreadable(f"{self._path} is damaged: a line does not match its checksum. Restore it from a backup.")
        return entries

    def append(self, entry: Entry) -> None:
        """On return the entry is on disk."""
        line = entry.summed().encode() + b"\n"
        try:
            with self._path.open("r+b") as file:
                file.seek(self._size)
                file.write(line)
                file.truncate()
                os.fsync(file.fileno())
        except OSError as error:
            raise FedledgerError(f"the local chain cannot write its journal {self._path}: {error.strerror}") from None
        self._size += len(line)

    def cut(self, size: int) -> None:
        """Forget what came after `size`. Only for entries whose replay changes nothing, as a crash may keep them."""
        os.truncate(self._path, size)
        self._size = size
