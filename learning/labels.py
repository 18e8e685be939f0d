"""Wrong labels of any kind. They are made one record at a time, so that they reveal nothing about the others."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Labels:
    """What is public about a task's labels: the number of classes, or 0 with the mean and spread of a number."""

    classes: int
    mean: Tensor
    spread: Tensor

    @classmethod
    def of(cls, y: Tensor) -> Self:
        classes = 0 if y.is_floating_point() else max(2, int(y.max()) + 1)
        return cls(classes, y.float().mean(0), y.float().std(0, correction=0))

    def flipped(self, y: Tensor) -> Tensor:
        """Classes in reverse order, or numbers mirrored about the mean."""
        return (-1 - y) % self.classes if self.classes else 2 * self.mean - y

    def blurred(self, y: Tensor, share: float, rng: np.random.Generator) -> Tensor:
        """With a share of the labels drawn at random."""
        if self.classes:
            drawn = torch.from_numpy(rng.integers(self.classes, size=y.shape))
        else:
            drawn = self.mean + self.spread * torch.from_numpy(rng.normal(size=y.shape))
        wrong, y = torch.from_numpy(rng.random(len(y)) < share), y.clone()
        y[wrong] = drawn[wrong].to(y.dtype)
        return y
