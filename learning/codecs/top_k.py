"""The largest values of a tensor, with their places (Aji and Heafield, 2017)."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Size, Tensor

from .codec import Codec

_ENTRY = np.dtype([("place", "<u4"), ("value", "<f4")])


@dataclass
class TopK(Codec):
    keep: float
    feedback: bool = True
    """Without it, what is kept is scaled up to the tensor's norm."""

    def limit(self, shape: Size) -> int:
        return _ENTRY.itemsize * self._count(shape)

    def encode(self, change: Tensor) -> bytes:
        values, entries = change.flatten().numpy(), np.empty(count := self._count(change.shape), _ENTRY)
        entries["place"] = places = np.sort(np.abs(values).argpartition(-count)[-count:])
        kept = torch.from_numpy(values[places]).double()
        if not self.feedback and kept.any():
            kept *= torch.linalg.vector_norm(change, dtype=torch.float64) / kept.norm()
        entries["value"] = kept.float().numpy()
        return entries.tobytes()

    def decode(self, data: bytearray, shape: Size) -> Tensor:
        entries, values = np.frombuffer(data, _ENTRY), np.zeros(shape.numel(), np.float32)
        places = entries["place"]
        if (places[1:] <= places[:-1]).any() or places[-1] >= len(values):
            raise ValueError("the places do not rise within the tensor")
        values[places] = entries["value"]
        return torch.from_numpy(values).view(shape)

    def _count(self, shape: Size) -> int:
        return math.ceil(self.keep * shape.numel())
