"""Peers with real data that try for more pay, or less work."""

import torch
from torch import Tensor

from .behaviour import Behaviour, Offer, Turn


class Scaled(Behaviour):
    strength = 5.0

    def act(self, turn: Turn) -> Tensor:
        return self.strength * turn.train(turn.records)


class ReplayOwn(Behaviour):
    def act(self, turn: Turn) -> Tensor:
        if "first" not in turn.memory:
            turn.memory["first"] = turn.train(turn.records)
        return turn.memory["first"]


class Copy(Behaviour):
    identities = "copy"


class Split(Behaviour):
    identities = "split"


class LessData(Behaviour):
    strength, most = 0.25, 1.0

    @property
    def effort(self) -> float:
        return self.strength


class MoreNoise(Behaviour):
    """Adds noise of `strength` times the update's norm."""

    strength = 1.0

    def act(self, turn: Turn) -> Tensor:
        change = turn.train(turn.records)
        return change + self.strength * change.square().mean().sqrt() * torch.randn_like(change)


class Inflate(Behaviour):
    """Lies to the owner, since a claim above the admitted number is cut to it."""

    strength = 10.0

    def states(self, held: int) -> int:
        return min(2**32 - 1, max(1, round(self.strength * held)))


class FalseBid(Behaviour):
    strength = 2.0

    def act(self, turn: Turn) -> Offer:
        return Offer(turn.train(turn.records), bid=self.strength * turn.view.price(1.0))
