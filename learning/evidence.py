"""The scorer `evidence`: how surely the new part of an update predicts the validation labels."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from statistics import median

import torch
from torch import Tensor

from .agreement import Agreement
from .likelihood import Fit
from .state import RECENT, State, Update

CHANCE = 2.0  # What an update made without data reaches by luck.
LUCK = 0.25  # While much is left to learn, luck reaches further: this share of the median update's statistic.
STEP = 0.5  # Evidence is public, and any finer would let a peer probe the validation set.


def weigh(state: State, updates: Sequence[Update], agree: Agreement) -> list[float]:
    """Each update's evidence beyond chance, negative if it points away from the labels."""
    base, validation = state.base, state.base.validation
    earlier = [model.logits - base.logits for model in state.history[-RECENT:-1]]
    known = Fit(torch.stack([base.logits, *earlier]), validation.y)
    novel = _without_span([model.weights for model in state.history])
    raw = (known.test(validation.logits(base.weights + novel(u.change)) - base.logits).statistic for u in updates)
    values = agree("an update's evidence", raw, slack=0.02)
    chance = max(CHANCE, LUCK * median(values))
    return [_shrink(value, chance) for value in values]


def _without_span(models: Sequence[Tensor]) -> Callable[[Tensor], Tensor]:
    """A function that takes from an update what the first model and the global steps explain."""
    basis = torch.stack([models[0], *(after - before for before, after in pairwise(models))])
    basis = torch.nn.functional.normalize(basis, out=basis)
    gram = (basis @ basis.T).double()
    inverse = torch.linalg.inv(gram + 1e-4 * torch.eye(len(gram)))
    return lambda change: change - (inverse @ (basis @ change).double()).float() @ basis


def _shrink(value: float, chance: float) -> float:
    beyond = STEP * round(max(0.0, abs(value) - chance) / STEP)
    return math.copysign(beyond, value) if beyond else 0.0
