"""Every value as it is, in four bytes."""

import torch
from torch import Size, Tensor

from .codec import Codec


class Dense(Codec):
    def limit(self, shape: Size) -> int:
        return 4 * shape.numel()

    def encode(self, change: Tensor) -> memoryview:
        return change.contiguous().numpy().data.cast("B")

    def decode(self, data: bytearray, shape: Size) -> Tensor:
        return torch.frombuffer(data, dtype=torch.float32).view(shape)
