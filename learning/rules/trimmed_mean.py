"""The trimmed mean (Yin et al., 2018): in each coordinate, the mean without the f highest and the f lowest values."""

import numpy as np
import torch

from ..inputs import RoundInputs, Step
from .robust import attackers, blocks, candidates, for_all


class TrimmedMean:
    def combine(self, inputs: RoundInputs) -> Step:
        return trim(inputs, attackers(inputs))


def trim(inputs: RoundInputs, cut: int) -> Step:
    """An update's weight is its share of the values that were kept. A value that ties with a kept one counts too."""
    means, counts = [], np.zeros(len(candidates(inputs)), np.int64)
    for block in blocks(inputs):
        kept = np.sort(block, axis=0)[cut : len(block) - cut]
        total = np.zeros(block.shape[1])  # Sorts differ in where they put -0, and a sum that starts at +0 hides that.
        for row in kept:  # `sum` would choose its own order.
            total += row
        means.append((total / len(kept)).astype(np.float32))
        counts += ((kept[0] <= block) & (block <= kept[-1])).sum(1)
    change = torch.from_numpy(np.concatenate(means))
    return Step(inputs.base.moved(change), for_all(inputs, (counts / counts.sum()).tolist()))
