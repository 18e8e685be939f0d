"""A cosine filter: the mean of the clipped updates by records, without those that point away from the others.

It is the test of FLTrust (Cao et al., 2021), with the other updates' direction in place of the server's own update.
"""

from collections.abc import Sequence

import torch

from ..inputs import RoundInputs, Step
from .robust import candidates


class Cosine:
    def combine(self, inputs: RoundInputs) -> Step:
        found = cosines(inputs, norms(inputs))
        ranked = sorted((found[i] for i in candidates(inputs)), reverse=True)
        # A majority is always left. Near an optimum, honest updates point away from each other too.
        bar = min(inputs.plan.aggregation.min_cosine, ranked[len(ranked) // 2])
        return inputs.average([size * (cosine >= bar) for size, cosine in zip(inputs.sizes, found, strict=True)])


def norms(inputs: RoundInputs) -> list[float]:
    own = (float(torch.linalg.vector_norm(update.change, dtype=torch.float64)) for update in inputs.updates)
    return inputs.agree("an update's norm", own)


def cosines(inputs: RoundInputs, lengths: Sequence[float]) -> list[float]:
    """Between each update and the sum of the others' unit vectors, or 0 where either is zero."""

    def unit(i: int) -> torch.Tensor:
        return inputs.updates[i].change.double() * (1 / lengths[i] if lengths[i] else 0.0)

    total = torch.zeros_like(inputs.base.weights, dtype=torch.float64)
    for i in range(len(lengths)):
        total += unit(i)

    def cosine(own: torch.Tensor) -> float:
        others = total - own
        return float(own @ others / (others.norm() + 1e-6))  # Others that cancel leave only rounding errors.

    return inputs.agree("an update's cosine", (cosine(unit(i)) for i in range(len(lengths))), slack=1e-6)
