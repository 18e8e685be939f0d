"""The 1,797 handwritten digits of 8x8 pixels that scikit-learn carries (Alpaydin and Kaynak, UCI, 1998)."""

from importlib.metadata import distribution

import numpy as np
import torch
from torch import Tensor, nn

from .task import Images, Records, linear, mlp, pixels

HELD_OUT = 300
NORM = 4.0


class Digits(Images):
    def __init__(self, model: str, seed: int) -> None:
        self._model = model
        # Importing scikit-learn for its loader would take a second in every process.
        path = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
        table = np.random.default_rng(seed).permutation(np.loadtxt(str(path), np.float32, delimiter=","))
        self._centre = torch.from_numpy(table[-HELD_OUT:, :-1]).mean(0)
        self._x, self._y = self.encode(table[:, :-1]), torch.from_numpy(table[:, -1]).long()

    def encode(self, raw: np.ndarray) -> Tensor:
        """Centred on the validation set, never on a peer's data. One norm for all makes the most of clipping."""
        return NORM * nn.functional.normalize(pixels(raw, 8, 16).flatten(1) - self._centre)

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
