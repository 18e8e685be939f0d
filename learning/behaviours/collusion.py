"""Colluders. They cannot read the honest updates, so they estimate them by training on their own records."""

import torch
from torch import Tensor

from .behaviour import Behaviour, Turn


class Colluder(Behaviour):
    kind, colludes, trainings = "poison", True, 4

    def estimates(self, turn: Turn) -> Tensor:
        return torch.stack([turn.train(turn.allies[i % len(turn.allies)]()) for i in range(self.trainings)])


class Alie(Colluder):
    """A Little Is Enough (Baruch et al., 2019): the mean, moved by a few standard deviations in every weight."""

    strength = 1.5

    def act(self, turn: Turn) -> Tensor:
        updates = self.estimates(turn)
        return updates.mean(0) + self.strength * updates.std(0)


class InnerProduct(Colluder):
    """Inner product manipulation (Xie et al., 2020): a negative multiple of the mean."""

    strength = 2.0

    def act(self, turn: Turn) -> Tensor:
        return -self.strength * self.estimates(turn).mean(0)
