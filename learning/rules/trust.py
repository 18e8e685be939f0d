"""The mean of the clipped updates by records x sigmoid(evidence so far), without those that do clear harm."""

import math
from collections.abc import Mapping, Sequence

import torch

from ..agreement import Agreement
from ..likelihood import calibrate, cross_entropy
from ..state import Model, Standing, Update
from .rule import Step, average

CREDIT = 10.0  # Evidence that every peer is lent, so that a newcomer starts trusted.
DOUBT = 0.35  # A peer with this share of the median peer's evidence gets half of its weight.
HARM = 0.01  # An update is left out when the loss without it is lower by this share, plus two standard errors.


def combine(
    base: Model,
    updates: Sequence[Update],
    clipped: Sequence[Update],
    standings: Mapping[str, Standing],
    agree: Agreement,
) -> Step:
    trust = agree("a peer's trust", (_trust(standings[update.peer]) for update in clipped))
    weights = [update.records * share for update, share in zip(clipped, trust, strict=True)]
    return average(clipped, _screen(base, clipped, weights, agree))


def _trust(standing: Standing) -> float:
    q = 20 * ((CREDIT + standing.shown) / (CREDIT + standing.usual) - DOUBT)
    return 1 / (1 + math.exp(-max(q, -20)))


def _screen(base: Model, updates: Sequence[Update], weights: list[float], agree: Agreement) -> list[float]:
    """Zero the weight of the most harmful update, again and again, while a majority is left."""
    y = base.validation.y
    outputs = torch.stack([base.validation.logits(base.weights + update.change) for update in updates])
    weights = list(weights)
    for _ in range((len(updates) - 1) // 2):
        shares = torch.tensor(weights, dtype=torch.float64)
        total = torch.tensordot(shares, outputs, 1)
        fit = calibrate(total / shares.sum(), y)
        kept = [i for i, weight in enumerate(weights) if weight]
        without = ((total - weights[i] * outputs[i]) / math.fsum(weights[:i] + weights[i + 1 :]) for i in kept)
        gains = (fit.losses - cross_entropy(fit.slopes * logits + fit.priors, y) for logits in without)
        sure = (float(gain.mean() - 2 * gain.std() / len(y) ** 0.5) - HARM * fit.loss for gain in gains)
        harms = agree("an update's harm", sure, slack=1e-4 + 1e-3 * fit.loss)
        if max(harms) <= 0:
            break
        weights[kept[harms.index(max(harms))]] = 0.0
    return weights
