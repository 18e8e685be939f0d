"""What a task gives to a federation."""

import math
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from ...common.errors import BadInput
from ..records import Records


class Task(Protocol):
    def sites(self) -> Sequence[Callable[[], Records]]:
        """Each honest peer's own records. Without any, the peers are dealt those of `labels` and `train`."""
        return ()

    def model(self) -> nn.Module:
        """A new classifier, with its first weights."""
        ...

    def labels(self) -> np.ndarray:
        """The label of each record that can be dealt to peers."""
        ...

    def train(self, rows: np.ndarray) -> Records: ...

    def encode(self, raw: np.ndarray) -> Tensor:
        """The model's inputs for a peer's own records, each encoded without regard to the others."""
        ...

    def validation(self) -> Records:
        """What aggregators score with."""
        ...

    def test(self) -> Records:
        """What no aggregator sees."""
        ...


def pixels(raw: np.ndarray, side: int, brightest: int) -> Tensor:
    """Square images of one channel, from an array with one image a row."""
    if raw.ndim < 2 or math.prod(raw.shape[1:]) != side * side:
        raise BadInput(f"x has the shape {raw.shape}, and the task needs an image of {side} by {side} for each record.")
    if not (raw.min() >= 0 and 1 < raw.max() <= brightest):
        raise BadInput(f"x goes from {raw.min():g} to {raw.max():g}, and the task needs pixels from 0 to {brightest}.")
    return torch.from_numpy(raw.astype(np.float32, order="C")).reshape(-1, 1, side, side)


def linear(features: int, classes: int) -> nn.Module:
    """A linear model from zero. A random start would pay peers for undoing it."""
    layer = nn.Linear(features, classes)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return nn.Sequential(nn.Flatten(), layer)


def mlp(features: int, classes: int) -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(features, 128), nn.ReLU(), nn.Linear(128, classes))
