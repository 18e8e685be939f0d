"""The latest files that came through a gateway, kept on disk so that none is downloaded twice."""

import os
import time
from pathlib import Path

from ..common.access import Access
from ..common.cid import cid_of
from ..common.files import write
from .blobs import Blobs

FILES = 3  # A round's model and report, and the charter, which a restart reads first.


class RecentBlobs(Blobs):
    """For one thread. What is read from `folder` is verified like any other read."""

    def __init__(self, address: str, access: Access | None, folder: Path) -> None:
        super().__init__(address, access)
        self._folder = folder
        folder.mkdir(exist_ok=True)

    def get(self, cid: str, max_bytes: int, timeout_s: float = 10) -> bytes:
        path = self._folder / cid
        if not (path.is_file() and path.stat().st_size <= max_bytes and cid_of(data := path.read_bytes()) == cid):
            write(path, data := super().get(cid, max_bytes, timeout_s))
        os.utime(path, ns=(now := time.time_ns(), now))
        for old in sorted(self._folder.iterdir(), key=lambda file: file.stat().st_mtime_ns)[:-FILES]:
            old.unlink()
        return data
