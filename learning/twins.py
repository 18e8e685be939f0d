"""Updates that are as good as the same, as those from one training or one data set under several identities are."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .state import Update
from .vectors import SLICE, Vector, slices

SAME, APART = 0.05, 0.15  # Squared distances, as shares of the usual one between an update and its nearest.
# Longer updates are summed down to this length, which keeps their distances roughly. It is a prime, since the rows of
# a last layer add up to nothing.
FOLD = 4093


def count(updates: Sequence[Update], trained: int) -> list[float]:
    """For each update, how many there are of it, itself included, by their first `trained` values."""
    if len(updates) < 3:
        return [1.0] * len(updates)
    points = torch.stack([_folded(update.vector, trained) for update in updates])
    squares = torch.cdist(points, points).square_().fill_diagonal_(torch.inf)
    # Large peers have less noise, and so lie close together without sharing anything.
    noise = torch.tensor([update.records for update in updates], dtype=torch.float64) ** -2
    floor = 1e-10 * float(points.square().sum(1).max()) + 1e-300
    by_size = squares * 2 * noise.min() / (noise + noise[:, None])
    ratios = torch.maximum(_relative(squares, floor), _relative(by_size, floor))
    return (1 + ((APART - ratios) / (APART - SAME)).clamp(0, 1).sum(1)).tolist()


def _folded(vector: Vector, trained: int) -> Tensor:
    folded = torch.zeros(FOLD, dtype=torch.float64)
    for part in slices(trained, SLICE // FOLD * FOLD):
        whole = len(values := vector[part]) // FOLD * FOLD
        folded += values[:whole].view(-1, FOLD).sum(0, dtype=torch.float64)
        folded[: len(values) - whole] += values[whole:]
    return folded[:trained]


def _relative(squares: Tensor, floor: float) -> Tensor:
    return squares / (squares.amin(1).quantile(0.5) + floor)
