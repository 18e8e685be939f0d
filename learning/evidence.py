"""The test of each update against the validation labels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

import torch

from .agreement import Agreement
from .likelihood import Fit
from .state import RECENT, Model, State, Update
from .trials import trials

CHANCE, LUCK = 0.5, 0.25  # Off each statistic comes the larger of a constant and this share of the median update's.
AIMED = 3.0  # Evidence counts in full once the aim is this many standard deviations above a random direction's.
LEARNT = 0.05  # A model that explains less of the loss than this has nothing that an update could undo.
AGAINST = 2.0  # Evidence against an update counts only beyond this many, of both kinds.


@dataclass(frozen=True)
class Reading:
    """What the validation set says of one update."""

    evidence: float
    """How surely its new part predicts the labels, beyond chance. It is negative if it points away from them."""
    contrary: float
    """By how many standard deviations it works against the labels and against what the model has learnt."""
    damage: float
    """By how much it would raise the loss on its own, as a share of the loss, to second order."""


def read(state: State, updates: Sequence[Update], agree: Agreement) -> list[Reading]:
    base, fit = state.base, state.base.fit
    earlier = [model.logits - base.logits for model in state.history[-RECENT:-1]]
    known = Fit(torch.stack([base.logits, *earlier]), base.validation.y)
    learnt = fit.plain(base.logits).flatten()
    size = learnt @ learnt + 1e-8 * base.logits.square().sum() + 1e-6 * fit.unit**2 * len(learnt)
    rows = [
        (known.test(new).statistic, aim, *fit.test(whole), float(learnt @ whole.flatten() / size))
        for whole, new, aim in trials(state, updates, known.residual)
    ]
    statistics, aims, *conduct = zip(*rows, strict=True)
    return list(map(Reading, _evidence(base, statistics, aims, agree), *_conduct(base, agree, *conduct)))


def _evidence(base: Model, statistics: Sequence[float], aims: Sequence[float], agree: Agreement) -> list[float]:
    statistics = agree("an update's evidence", statistics, slack=0.02)
    # Within chance an aim decides nothing, and where a small model has no more to learn it is all rounding.
    aims = [0.0 if -AGAINST <= statistic <= CHANCE else aim for statistic, aim in zip(statistics, aims, strict=True)]
    aims = agree("an update's aim", aims, slack=0.02 + 1e-3 * base.validation.network.trained**0.5)
    luck = LUCK * median(statistics)
    return [_coarse(_beyond_luck(statistic, aim, luck)) for statistic, aim in zip(statistics, aims, strict=True)]


def _beyond_luck(statistic: float, aim: float, luck: float) -> float:
    if statistic < 0:
        return min(0.0, statistic + max(AGAINST, luck)) if aim < -AGAINST else 0.0
    sure = min(1.0, max(0.0, aim / AIMED))
    return max(0.0, statistic - max(CHANCE, luck)) * sure * math.sqrt(sure)


def _coarse(value: float) -> float:
    """Evidence is public, and any finer would let a peer probe the validation set."""
    step = 0.5 if abs(value) >= 1 else 0.1
    return round(step * round(value / step), 1) + 0.0


def _conduct(
    base: Model, agree: Agreement, statistics: Sequence[float], damages: Sequence[float], growths: Sequence[float]
) -> tuple[list[float], list[float]]:
    statistics = agree("an update's statistic", statistics, slack=0.02)
    learnt = 1 - base.fit.loss / (base.validation.blind_loss + 1e-30)
    knows = agree.one("what the model has learnt", learnt, slack=1e-3) > LEARNT
    growths = agree("an update's effect on the outputs", growths, slack=1e-3) if knows else [0.0] * len(growths)
    damages = agree("an update's damage", damages, slack=1e-3)
    contrary = zip(_below(statistics, 1.0), _below(growths, 0.025), strict=True)
    return [one + other for one, other in contrary], damages


def _below(values: Sequence[float], least: float) -> list[float]:
    """How far each value is below both 0 and the median, in their spread or in `least`."""
    middle = median(values)
    spread = max(least, 1.5 * median(abs(value - middle) for value in values))
    return [(min(0.0, middle) - value) / spread for value in values]
