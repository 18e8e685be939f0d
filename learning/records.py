"""Labelled records, as tensors with one row for each."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor

Inputs = Tensor | tuple[Tensor, ...]
"""What a model is called with: one tensor, or several as its positional arguments."""


def arguments(x: Inputs) -> tuple[Tensor, ...]:
    return x if isinstance(x, tuple) else (x,)


def each(x: Inputs, change: Callable[[Tensor], Tensor]) -> Inputs:
    return tuple(map(change, x)) if isinstance(x, tuple) else change(x)


def chunks(x: Inputs, size: int) -> Iterator[tuple[Tensor, ...]]:
    """The model's arguments, for `size` records at a time."""
    return zip(*(part.split(size) for part in arguments(x)), strict=True)


@dataclass(frozen=True)
class Records:
    x: Inputs
    y: Tensor
    """Classes counted from 0 as int64, or floats for regression."""
    people: Tensor | None = None
    """Whose each record is, counted from 0, where privacy is for each person."""

    def __len__(self) -> int:
        return len(self.y)

    def take(self, rows: Tensor) -> "Records":
        people = None if self.people is None else self.people[rows]
        return Records(each(self.x, lambda part: part.index_select(0, rows)), self.y[rows], people)
