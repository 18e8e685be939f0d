"""What every aggregation rule takes and gives."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from ..agreement import Agreement
from ..state import Model, Standing, Update


@dataclass(frozen=True)
class Step:
    model: Model
    weights: list[float]


class Rule(Protocol):
    def __call__(
        self,
        base: Model,
        updates: Sequence[Update],
        clipped: Sequence[Update],
        standings: Mapping[str, Standing],
        agree: Agreement,
    ) -> Step: ...


def average(base: Model, updates: Sequence[Update], weights: Sequence[float]) -> Step:
    """The model after the weighted mean of the updates, bit-identical on every machine."""
    total = math.fsum(weights)
    shares = [weight / total for weight in weights]
    change = torch.zeros_like(updates[0].change)
    for update, share in zip(updates, shares, strict=True):
        change += update.change * share  # Two roundings. `add_(alpha=)` makes it one on some processors.
    return Step(Model(base.weights + change, base.validation), shares)
