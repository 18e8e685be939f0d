"""Vectors as long as the model, which are read a slice at a time, so that memory does not grow with their number."""

import math
import os
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

BLOCK = 2**21  # Values that are copied at a time, however large the model and however many the peers.
SLICE = 2**17  # Of one vector. It stays in the processor's cache.
HELD_BYTES = 2**24


class Vector(Protocol):
    """A flat float32 tensor, or a stand-in for one. A slice may be a view, so it is not to be changed."""

    def __len__(self) -> int: ...

    def __getitem__(self, part: slice, /) -> Tensor: ...


def slices(stop: int, width: int = SLICE, start: int = 0) -> Iterator[slice]:
    return (slice(at, min(stop, at + width)) for at in range(start, stop, width))


def stacked(vectors: Sequence[Vector], part: slice = slice(None)) -> Tensor:
    start, stop, _ = part.indices(len(vectors[0]))
    rows = torch.empty(len(vectors), stop - start)
    for row, vector in zip(rows, vectors, strict=True):
        for some in slices(stop, start=start):
            row[some.start - start : some.stop - start] = vector[some]
    return rows


def dot(one: Tensor, other: Tensor) -> float:
    return sum(float(one[part].double() @ other[part].double()) for part in slices(len(one)))


def norm(vector: Vector, start: int = 0, stop: int | None = None) -> float:
    parts = (vector[part].double() for part in slices(len(vector) if stop is None else stop, start=start))
    return math.sqrt(sum(float(part @ part) for part in parts))


class Shelf:
    """Keeps vectors of one length: a few in memory, and the rest in a nameless file in `folder`."""

    def __init__(self, length: int, folder: Path | None = None) -> None:
        self.length, self._folder = length, folder
        self._held: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._file: int | None = None
        self._free: list[int] = []
        self._end = 0

    def keep(self, vector: Vector) -> Vector:
        """The same values, for as long as the result is in use."""
        if not isinstance(vector, Tensor) or id(vector) in self._held:
            return vector
        if (len(self._held) + 1) * vector.nbytes <= HELD_BYTES:
            self._held[id(vector)] = vector
            return vector
        if self._file is None:
            with tempfile.TemporaryFile(dir=self._folder) as file:
                self._file = os.dup(file.fileno())
            weakref.finalize(self, os.close, self._file)
        if not self._free:
            self._free.append(self._end)
            self._end += vector.nbytes
        shelved = _Shelved(self, self._file, offset := self._free.pop())
        weakref.finalize(shelved, self._free.append, offset)
        data, done = vector.contiguous().numpy().data.cast("B"), 0
        while done < len(data):  # A short write is followed by the error that explains it.
            done += os.pwrite(self._file, data[done:], offset + done)
        return shelved


class _Shelved:
    def __init__(self, shelf: Shelf, file: int, offset: int) -> None:
        self._shelf, self._file, self._offset = shelf, file, offset

    def __len__(self) -> int:
        return self._shelf.length

    def __getitem__(self, part: slice, /) -> Tensor:
        start, stop, _ = part.indices(len(self))
        values = torch.empty(max(0, stop - start), dtype=torch.float32)
        os.preadv(self._file, [values.numpy().data], self._offset + 4 * start)
        return values
