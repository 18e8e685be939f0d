"""A free rider that knows the scoring rule, and searches for a gap in it with its own published evidence.

The rule takes the span of the public steps out of an update. A part of a step, or a step bent element by element,
lies outside that span and may still point downhill. So it tries such shapes in turn, keeps one while it shows
evidence, and turns it round if the evidence is negative.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .behaviour import Turn
from .riders import JITTER, Rider


def _head(turn: Turn, vector: Tensor) -> Tensor:
    """Only the last layer's part, or half of a single layer."""
    body = sum([weight.numel() for weight in turn.network.module.parameters() if weight.requires_grad][:-2])
    return vector * (torch.arange(len(vector)) >= (body or len(vector) // 2))


def _large(vector: Tensor) -> Tensor:
    return vector * (vector.abs() > 1.5 * vector.square().mean().sqrt())


SHAPES: list[Callable[[Turn, Tensor, Tensor], Tensor]] = [  # Of the last step, and of all steps together.
    lambda turn, last, whole: _head(turn, last),
    lambda turn, last, whole: _large(whole),
    lambda turn, last, whole: last * (last * (whole - last) >= 0),
    lambda turn, last, whole: _head(turn, whole),
    lambda turn, last, whole: _large(last),
    lambda turn, last, whole: last * whole.abs(),
    lambda turn, last, whole: last.sign(),
    lambda turn, last, whole: _head(turn, turn.base),
]


class Probe(Rider):
    strength = 3.0

    def act(self, turn: Turn) -> Tensor:
        if turn.view.number == 1:
            return JITTER * torch.randn_like(turn.base)
        found: dict[int, float] = {}
        for past in turn.view.past:  # Its choices follow from the evidence, so they need not be remembered.
            if past.round > 1:
                shape, sign = _choose(found, turn.rank + past.round)
                found[shape] = sign * past.evidence
        shape, sign = _choose(found, turn.rank + turn.view.number)
        last = turn.step(turn.view.number - 1)
        change = SHAPES[shape](turn, last, turn.base - turn.model(0))
        return sign * self.strength * last.norm() * torch.nn.functional.normalize(change, dim=0)


def _choose(found: dict[int, float], turn: int) -> tuple[int, int]:
    """The shape with the most evidence when last tried, and its sign. Without any, the next in turn."""
    best = max(found, key=lambda shape: abs(found[shape]), default=None)
    if best is None or not found[best]:
        return (turn - 2) % len(SHAPES), 1
    return best, 1 if found[best] > 0 else -1
