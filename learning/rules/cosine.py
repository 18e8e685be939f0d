"""A cosine filter: the mean of the clipped updates by records, without those that point away from the others.

It is the test of FLTrust (Cao et al., 2021), with the other updates' direction in place of the server's own update.
"""

from collections.abc import Iterator, Sequence

import torch

from ..inputs import RoundInputs, Step
from ..vectors import norm, slices
from .robust import candidates


class Cosine:
    def combine(self, inputs: RoundInputs) -> Step:
        found = cosines(inputs, norms(inputs))
        ranked = sorted((found[i] for i in candidates(inputs)), reverse=True)
        # A majority is always left. Near an optimum, honest updates point away from each other too.
        bar = min(inputs.plan.aggregation.min_cosine, ranked[len(ranked) // 2])
        return inputs.average([size * (cosine >= bar) for size, cosine in zip(inputs.sizes, found, strict=True)])


def norms(inputs: RoundInputs) -> list[float]:
    return inputs.agree("an update's norm", (norm(update.vector) for update in inputs.updates))


def cosines(inputs: RoundInputs, lengths: Sequence[float]) -> list[float]:
    """Between each update and the sum of the others' unit vectors, or 0 where either is zero."""

    def units(part: slice) -> Iterator[torch.Tensor]:
        for update, length in zip(inputs.updates, lengths, strict=True):
            yield update.vector[part].double() * (1 / length if length else 0.0)

    products, squares = torch.zeros(2, len(lengths), dtype=torch.float64)
    for part in slices(len(inputs.base.vector)):
        total = sum(units(part))
        for i, own in enumerate(units(part)):
            others = total - own
            products[i] += own @ others
            squares[i] += others @ others
    found = products / (squares.sqrt() + 1e-6)  # Others that cancel leave only rounding errors.
    return inputs.agree("an update's cosine", found.tolist(), slack=1e-6)
