"""A whole update under the plan's codec, as a safetensors file of bytes.

Each coded tensor is named by its place in the model. Small tensors and running statistics go whole, and together.
"""

from collections.abc import Mapping

import numpy as np
import safetensors.numpy
import torch
from torch import Size, Tensor

from ...common.code import blamed
from ...common.errors import BadInput
from ...common.files import Unreadable
from ...plan import Plan
from ..weights import Network, WrongTensors, parse
from . import codec_of
from .dense import Dense

SMALL = 256  # Tensors with fewer values are mostly biases and gains: they matter, and would save under a kilobyte.
ENTRY_BYTES = 100  # What one more tensor adds to the file's header, at most.
ROOM_BYTES = 4096  # For the rest of that header, and for age's.
WHOLE = "whole"


class Coder:
    def __init__(self, plan: Plan, network: Network) -> None:
        self.codec, self._name, self._size = codec_of(plan), plan.aggregation.codec, network.size
        self._coded: dict[str, tuple[slice, Size]] = {}
        self._whole: list[slice] = []
        self._limits: dict[str, int] = {}
        end = 0
        for place, shape in enumerate(map(Size, network.shapes.values())):
            span = slice(end, end := end + shape.numel())
            with blamed(self._name):
                limit = int(self.codec.limit(shape))
            if end <= network.trained and shape.numel() >= SMALL and limit + ENTRY_BYTES < 4 * shape.numel():
                self._coded[str(place)], self._limits[str(place)] = (span, shape), limit
            elif shape.numel():
                self._whole.append(span)
        self._whole_sizes = [span.stop - span.start for span in self._whole]
        if self._whole:
            self._limits[WHOLE] = 4 * sum(self._whole_sizes)
        self.max_file_bytes = sum(size + size // 400 + ENTRY_BYTES for size in self._limits.values()) + ROOM_BYTES
        """With the header and the sealing."""

    def encode(self, change: Tensor, header: str) -> bytes:
        codes = {name: self._code(name, change[span].view(shape)) for name, (span, shape) in self._coded.items()}
        if self._whole:
            codes[WHOLE] = Dense().encode(torch.cat([change[span] for span in self._whole]) if codes else change)
        tensors = {name: np.frombuffer(code, np.uint8) for name, code in codes.items()}
        return safetensors.numpy.save(tensors, {"fedledger": header})

    def parse(self, data: bytes) -> tuple[str, dict[str, Mapping]]:
        """A file that was all header would take many times its size to read."""
        if int.from_bytes(data[:8], "little") > ROOM_BYTES + ENTRY_BYTES * len(self._limits):
            raise Unreadable("the file is not safetensors with a header of an update's size")
        return parse(data)

    def decode(self, tensors: Mapping[str, Mapping]) -> Tensor:
        """The flat vector for the tensors that `parse` found. Whatever they hold, it raises only `Unreadable`."""
        if tensors.keys() != self._limits.keys() or not all(map(self._fits, tensors, tensors.values())):
            raise WrongTensors("the file's tensors are not those of the model under the plan's codec")
        whole = (
            Dense().decode(tensors[WHOLE]["data"], Size([sum(self._whole_sizes)])) if self._whole else torch.empty(0)
        )
        if not self._coded:
            return whole
        change = torch.empty(self._size)
        for span, values in zip(self._whole, whole.split(self._whole_sizes), strict=True):
            change[span] = values
        for name, (span, shape) in self._coded.items():
            change[span] = self._values(data, shape) if (data := tensors[name]["data"]) else torch.nan
        return change

    def check(self) -> None:
        """Raises `BadInput` unless the codec reads what it writes. A published plan cannot change its code."""
        for name, (_, shape) in self._coded.items():
            for trial in torch.zeros(shape), torch.randn(shape, generator=torch.Generator().manual_seed(0)):
                try:
                    values = self._values(bytearray(self._code(name, trial)), shape)
                except Unreadable as error:
                    raise BadInput(f"{error}.") from None
                if not values.isfinite().all():
                    raise BadInput(f"the codec {self._name} turns finite values into others.")

    def _fits(self, name: str, tensor: Mapping) -> bool:
        size, limit = len(tensor["data"]), self._limits[name]
        return (tensor["dtype"], tensor["shape"]) == ("U8", [size]) and limit * (name == WHOLE) <= size <= limit

    def _code(self, name: str, values: Tensor) -> bytes | memoryview:
        """No bytes stand for values that are not finite: training can diverge, and that must cost no stake."""
        if not np.isfinite(values.numpy()).all():
            return b""
        with blamed(self._name):
            code = self.codec.encode(values.clone())
            if not 0 < (size := np.frombuffer(code, np.uint8).size) <= (limit := self._limits[name]):
                raise BadInput(f"the codec {self._name} gave {size:,} bytes, and its limit allows 1 to {limit:,}.")
        return code

    def _values(self, data: bytearray, shape: Size) -> Tensor:
        try:
            values = self.codec.decode(data, shape)
            if (values.dtype, values.shape) != (torch.float32, shape):
                raise ValueError(f"it should give a float32 tensor of the shape {list(shape)}")
        except MemoryError:  # It says nothing of the file, and another replica would not agree.
            raise
        except Exception as error:
            raise Unreadable(f"the codec {self._name} cannot decode a tensor: {error}") from None
        return values.detach().reshape(-1)
