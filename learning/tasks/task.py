"""What a task gives to a federation."""

from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor, nn


class Records(NamedTuple):
    x: Tensor
    y: Tensor


class Task(Protocol):
    def model(self) -> nn.Module:
        """A new classifier, with its first weights."""
        ...

    def labels(self) -> np.ndarray:
        """The label of each record that can be dealt to peers."""
        ...

    def train(self, rows: np.ndarray) -> Records: ...

    def validation(self) -> Records:
        """What aggregators score with."""
        ...

    def test(self) -> Records:
        """What no aggregator sees."""
        ...


def linear(features: int, classes: int) -> nn.Module:
    """A linear model from zero. A random start would pay peers for undoing it."""
    layer = nn.Linear(features, classes)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return nn.Sequential(nn.Flatten(), layer)


def mlp(features: int, classes: int) -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(features, 128), nn.ReLU(), nn.Linear(128, classes))
