"""Labelled records, as tensors with one row for each."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

Inputs = Tensor | tuple[Tensor, ...]
"""What a model is called with: one tensor, or several as its positional arguments."""


def arguments(x: Inputs) -> tuple[Tensor, ...]:
    return x if isinstance(x, tuple) else (x,)


def each(x: Inputs, change: Callable[[Tensor], Tensor]) -> Inputs:
    return tuple(map(change, x)) if isinstance(x, tuple) else change(x)


def moved(values: Tensor, device: torch.device) -> Tensor:
    """On that device. A copy to a GPU does not wait for the work before it."""
    return values.to(device, non_blocking=device.type == "cuda")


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
    muted: Tensor | None = None
    """True for the records that training ignores. They still count towards the size, which is public."""

    def __len__(self) -> int:
        return len(self.y)

    def take(self, rows: Tensor) -> "Records":
        people, muted = (None if marks is None else marks[rows] for marks in (self.people, self.muted))
        return Records(
            each(self.x, lambda part: part.index_select(0, moved(rows, part.device))), self.y[rows], people, muted
        )

    def heard(self) -> Tensor:
        """The rows that are not muted."""
        return torch.arange(len(self)) if self.muted is None else (~self.muted).nonzero().flatten()


def size_of(records: Records) -> int:
    """The size that a peer states, which is public. Where people are the unit, a count of rows would tell of one."""
    return len(records) if records.people is None else len(records.people.unique())
