"""The 1,797 handwritten digits of 8x8 pixels that scikit-learn carries (Alpaydin and Kaynak, UCI, 1998)."""

from importlib.metadata import distribution

import numpy as np
import torch
from torch import nn

from .task import Records, linear, mlp

HELD_OUT = 300
NORM = 4.0


class Digits:
    def __init__(self, model: str, seed: int) -> None:
        self._model = model
        # Importing scikit-learn for its loader would take a second in every process.
        path = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
        table = np.random.default_rng(seed).permutation(np.loadtxt(str(path), np.float32, delimiter=","))
        pixels, self._y = torch.from_numpy(table[:, :-1]), torch.from_numpy(table[:, -1]).long()
        # Centred on the validation set, never on a peer's data. One norm for all makes the most of clipping.
        self._x = NORM * nn.functional.normalize(pixels - pixels[-HELD_OUT:].mean(0))

    def model(self) -> nn.Module:
        return (linear if self._model == "linear" else mlp)(64, 10)

    def labels(self) -> np.ndarray:
        return self._y[: -2 * HELD_OUT].numpy()

    def train(self, rows: np.ndarray) -> Records:
        return Records(self._x[rows], self._y[rows])

    def validation(self) -> Records:
        return Records(self._x[-HELD_OUT:], self._y[-HELD_OUT:])

    def test(self) -> Records:
        return Records(self._x[-2 * HELD_OUT : -HELD_OUT], self._y[-2 * HELD_OUT : -HELD_OUT])
