"""What a peer's updates have lost to the codec so far. It is made from noised updates alone, so it costs no privacy."""

import hashlib
import os
from pathlib import Path

import safetensors.torch
from torch import Tensor

from ..common.files import write


class Residual:
    """A new one is drafted beside its update, and counts only once the budget has let that very update out.

    So after a crash none is added twice, and none comes from a second training under one charge.
    """

    def __init__(self, path: Path | None) -> None:
        """Without a path it is kept in memory."""
        self._path = path
        self._held: Tensor | None = None
        self._drafts: dict[bytes, Tensor] = {}

    def added_to(self, change: Tensor) -> Tensor:
        if self._path and self._path.exists():
            return change + safetensors.torch.load(self._path.read_bytes())["lost"]
        return change if self._held is None else change + self._held

    def draft(self, sealed: bytes, lost: Tensor) -> None:
        if self._path:
            write(_draft(self._path, sealed), safetensors.torch.save({"lost": lost}))
        else:
            self._drafts[sealed] = lost

    def confirm(self, sealed: bytes) -> None:
        """This update is the one that leaves. Saying so again changes nothing."""
        if self._drafts:
            self._held, self._drafts = self._drafts.get(sealed, self._held), {}
        if self._path and (drafts := list(self._path.parent.glob(f"{self._path.name}.*"))):
            own = _draft(self._path, sealed)
            for draft in drafts:
                draft.replace(self._path) if draft == own else draft.unlink()
            folder = os.open(self._path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)


def _draft(path: Path, sealed: bytes) -> Path:
    return path.with_name(f"{path.name}.{hashlib.sha256(sealed).hexdigest()[:32]}")
