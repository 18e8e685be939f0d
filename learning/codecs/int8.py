"""Each value as the nearest of 255 even steps, which reach to the tensor's largest."""

import struct

import torch
from torch import Size, Tensor

from .codec import Codec


class Int8(Codec):
    def limit(self, shape: Size) -> int:
        return 4 + shape.numel()

    def encode(self, change: Tensor) -> bytes:
        step = (change.abs().max() / 127).clamp(min=1e-30)
        return struct.pack("<f", float(step)) + (change / step).round_().to(torch.int8).numpy().tobytes()

    def decode(self, data: bytearray, shape: Size) -> Tensor:
        (step,) = struct.unpack_from("<f", data)
        return torch.frombuffer(data, dtype=torch.int8, offset=4).view(shape).float().mul_(step)
