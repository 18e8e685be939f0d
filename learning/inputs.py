"""What a round's rule, scorer and payout work from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..plan import Plan
from .agreement import Agreement
from .evidence import Reading
from .state import Model, Standing, State, Update
from .vectors import slices


@dataclass(frozen=True)
class Step:
    model: Model
    weights: list[float]
    """Each update's part in it. They add up to 1."""


@dataclass(frozen=True)
class RoundInputs:
    """Every list has one item for each usable update, in the order of the peers' addresses."""

    plan: Plan
    number: int
    state: State
    agree: Agreement
    updates: Sequence[Update]
    clipped: Sequence[Update]
    """The updates, cut to the median norm."""
    sizes: Sequence[float]
    """What a rule that goes by data size weighs with: the records, times the payout's favour."""
    readings: Sequence[Reading]
    """What the test against the validation labels found, whichever scorer the plan names."""
    standings: Sequence[Standing]
    """The same over all rounds so far, this one included."""

    @property
    def base(self) -> Model:
        return self.state.base

    def average(self, weights: Sequence[float], updates: Sequence[Update] | None = None) -> Step:
        """The step to the weighted mean of the clipped updates, or of those given. It has the same bits everywhere."""
        total = math.fsum(weights)
        shares = [weight / total for weight in weights]
        change = torch.zeros(len(self.base.vector))
        for update, share in zip(self.clipped if updates is None else updates, shares, strict=True):
            for part in slices(len(change)) if share else ():
                change[part].add_(update.vector[part] * share)  # Two roundings. `alpha=` makes it one on some CPUs.
        return Step(self.base.moved(change), shares)
