"""What a task gives to a federation."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from ...common.errors import BadInput
from ..arrays import read_inputs, read_records
from ..metrics import measure
from ..recipe import Recipe
from ..records import Inputs, Records


class Task(Protocol):
    """Only `sites`, `read`, `validation` and `test` touch a member's data, and aggregators call none of them."""

    has_test: bool = True
    has_metrics: bool = False
    """Whether `metrics` adds any of its own."""

    def model(self) -> nn.Module:
        """A new model, with its first weights."""
        ...

    def recipe(self) -> Recipe:
        return Recipe()

    def validation(self) -> Records:
        """What aggregators score with."""
        ...

    def test(self) -> Records:
        """What no aggregator sees. Without `has_test`, the validation set."""
        ...

    def sites(self) -> Sequence[Callable[[], Records]]:
        """Each honest peer's own records. Without any, the peers are dealt those of `labels` and `train`."""
        return ()

    def labels(self) -> np.ndarray:
        """The label of each record that can be dealt to peers."""
        raise BadInput('each peer of this task needs its own file, as in [local] data = ["a.csv", "b.csv"].')

    def train(self, rows: np.ndarray) -> Records:
        raise BadInput("this task has no public records.")

    def read(self, path: Path) -> Records:
        """A peer's own file. Each record is encoded without regard to the others."""
        ...

    def notes(self, path: Path) -> list[str]:
        """What a peer should know about its file. It is for that peer alone."""
        return []

    def inputs(self, path: Path) -> Inputs:
        """The model's inputs for a file that needs no labels, in the file's order."""
        ...

    def metrics(self, outputs: Tensor, y: Tensor) -> dict[str, float]:
        return measure(outputs, y)


class Images(Task):
    """A built-in task. A peer's own records come in a .npz file."""

    files: Sequence[Path] = ()

    def sites(self) -> Sequence[Callable[[], Records]]:
        return [partial(self.read, path) for path in self.files]

    @abstractmethod
    def encode(self, raw: np.ndarray) -> Tensor: ...

    def inputs(self, path: Path) -> Tensor:
        return read_inputs(path, self.encode)

    def read(self, path: Path) -> Records:
        return read_records(path, self.encode, classes=10)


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
