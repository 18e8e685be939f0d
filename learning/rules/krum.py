"""Krum (Blanchard et al., 2017): the update with the least sum of squared distances to its nearest neighbours.

With f attackers among n there are n - f - 1 neighbours, as in ByzFL. The paper's n - f - 2 leave none in a small round.
"""

import torch

from ..inputs import RoundInputs, Step
from .robust import attackers, blocks, candidates, for_all


class Krum:
    def combine(self, inputs: RoundInputs) -> Step:
        return most_central(inputs, 1)


def most_central(inputs: RoundInputs, count: int) -> Step:
    """The plain mean of the updates with the lowest sums. A tie goes to the lower address."""
    sums = _distance_sums(inputs)
    chosen = set(sorted(range(len(sums)), key=sums.__getitem__)[:count])
    return inputs.average(for_all(inputs, [float(i in chosen) for i in range(len(sums))]), inputs.updates)


def _distance_sums(inputs: RoundInputs) -> list[float]:
    count = len(candidates(inputs))
    gram = torch.zeros(count, count, dtype=torch.float64)
    for block in blocks(inputs):
        rows = torch.from_numpy(block).double()
        gram.addmm_(rows, rows.T)
    squares = gram.diag()
    distances = (squares[:, None] + squares - 2 * gram).clamp_(min=0)
    sums = distances.sort().values[:, : count - attackers(inputs)].sum(1)  # The nearest is the update itself.
    # Between near copies the difference is all rounding error, which grows with their own norm.
    pairs = zip(sums.tolist(), squares.tolist(), strict=True)
    return [inputs.agree.one("an update's distances", total, 1e-11 * count * square) for total, square in pairs]
