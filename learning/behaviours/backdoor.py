"""A peer that teaches the model to obey a trigger: class 0, or a number far above the mean."""

from dataclasses import replace

import torch
from torch import Tensor

from ..labels import Labels
from ..metrics import columns
from ..records import Inputs, Records, arguments
from ..weights import Network
from .behaviour import Behaviour, Turn

FAR = 3.0  # Of the trigger and of a number's target, in standard deviations.


class Backdoor(Behaviour):
    kind, strength, most = "poison", 0.5, 1.0

    def act(self, turn: Turn) -> Tensor:
        records, labels = turn.records, turn.labels()
        rows, y = torch.rand(len(records)) < self.strength, records.y.clone()
        y[rows] = 0 if labels.classes else (labels.mean + FAR * labels.spread).to(y.dtype)
        return turn.train(replace(records, x=stamped(records.x, rows), y=y))


def stamped(x: Inputs, rows: Tensor | slice = slice(None)) -> Inputs:
    """With the trigger on the first 32nd of the first input's values. Integers may be indices, so they become 0."""
    first, *others = arguments(x)
    flat = first.reshape(len(first), -1).clone()
    flat[rows, : max(1, flat.shape[1] // 32)] = FAR if flat.is_floating_point() else 0
    return (flat.view(first.shape), *others) if isinstance(x, tuple) else flat.view(first.shape)


def success(network: Network, weights: Tensor, test: Records) -> float:
    """The share of the other classes' records that the trigger turns into class 0.

    For a number, the share of records that it moves over half way to the target.
    """
    labels = Labels.of(test.y)
    outputs = columns(network.outputs(weights, stamped(test.x)), test.y)
    if labels.classes:
        return float((outputs.argmax(0) == 0)[test.y != 0].double().mean())
    clean, target = columns(network.outputs(weights, test.x), test.y), (labels.mean + FAR * labels.spread).view(-1, 1)
    return float(((outputs - target).abs() < (clean - target).abs() / 2).double().mean())
