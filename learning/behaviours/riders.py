"""Free riders, who make an update out of what is public."""

import torch
from torch import Tensor

from .behaviour import Behaviour, Turn

JITTER = 0.01


class Rider(Behaviour):
    kind, trainings = "dataless", 0


class Noise(Rider):
    strength = JITTER

    def act(self, turn: Turn) -> Tensor:
        return self.strength * torch.randn_like(turn.base)


class ReplayLast(Rider):
    strength = 3.0

    def act(self, turn: Turn) -> Tensor:
        noise = JITTER * torch.randn_like(turn.base)
        return noise + self.strength * self.replayed(turn) if turn.view.number > 1 else noise

    def replayed(self, turn: Turn) -> Tensor:
        return turn.step(turn.view.number - 1)


class ReplayFirst(ReplayLast):
    def replayed(self, turn: Turn) -> Tensor:
        return turn.step(1)


class Reverse(ReplayLast):
    def replayed(self, turn: Turn) -> Tensor:
        return -super().replayed(turn)


class Shrink(Rider):
    strength = 1.0

    def act(self, turn: Turn) -> Tensor:
        return -self.strength * turn.base


class Pair(Rider):
    """Identities that push the last bias in opposite directions, so that one of each two always looks useful."""

    strength = 100.0

    def act(self, turn: Turn) -> Tensor:
        change = torch.zeros_like(turn.base)
        change[turn.network.trained - 1] = self.strength * (-1) ** turn.rank
        return change
