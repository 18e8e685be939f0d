"""Each value's sign, times the tensor's root mean square, which keeps its norm (after Bernstein et al., 2018)."""

import struct
from dataclasses import dataclass

import numpy as np
import torch
from torch import Size, Tensor

from .codec import Codec

_SIGNS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1).astype(np.float32) * 2 - 1


@dataclass
class Sign(Codec):
    feedback: bool = True

    def limit(self, shape: Size) -> int:
        return 4 + (shape.numel() + 7) // 8

    def encode(self, change: Tensor) -> bytes:
        values = change.flatten().numpy()
        scale = struct.pack("<f", float(torch.linalg.vector_norm(change, dtype=torch.float64)) / len(values) ** 0.5)
        up, still = values > 0, np.flatnonzero(values == 0)
        # If all peers gave one sign to the weights that no record moves, those would drift.
        up[still] = np.random.default_rng(list(scale)).integers(2, size=len(still), dtype=bool)
        return scale + np.packbits(up).tobytes()

    def decode(self, data: bytearray, shape: Size) -> Tensor:
        if len(data) != self.limit(shape):
            raise ValueError("signs are missing")
        values = _SIGNS.take(np.frombuffer(data, np.uint8, offset=4), axis=0).reshape(-1)[: shape.numel()]
        return torch.from_numpy(values).view(shape).mul_(*struct.unpack_from("<f", data))
