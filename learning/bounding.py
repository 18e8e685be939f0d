"""Bounds every update by the median norm, so that size alone buys nothing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median

from torch import Tensor

from .agreement import Agreement
from .state import Update
from .vectors import Vector, norm


def clip(updates: Sequence[Update], trained: int, agree: Agreement) -> list[Update]:
    """Running statistics follow the first `trained` values. They have a scale of their own, and so a bound too."""
    weights, size = _factors(updates, 0, trained, agree), len(updates[0].vector)
    statistics = _factors(updates, trained, size, agree) if trained < size else weights
    return [
        update if factors == [1.0, 1.0] else replace(update, vector=_Scaled(update.vector, trained, *factors))
        for update, *factors in zip(updates, weights, statistics, strict=True)
    ]


def _factors(updates: Sequence[Update], start: int, stop: int, agree: Agreement) -> list[float]:
    norms = agree("an update's norm", (norm(update.vector, start, stop) for update in updates))
    bound = median(norms)
    return [bound / size if size > bound else 1.0 for size in norms]


@dataclass(frozen=True)
class _Scaled:
    vector: Vector
    trained: int
    weights: float
    statistics: float

    def __len__(self) -> int:
        return len(self.vector)

    def __getitem__(self, part: slice, /) -> Tensor:
        values, border = self.vector[part], max(0, self.trained - part.indices(len(self))[0])
        scaled = values * self.weights
        if border < len(values):
            scaled[border:] = values[border:] * self.statistics
        return scaled
