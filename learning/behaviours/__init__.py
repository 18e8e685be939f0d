"""What a local peer sends. Cheats are here so that a run can show what they earn."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..records import Records

Train = Callable[[Records], Tensor]
Behaviour = Callable[[Train, Records, Tensor], Tensor]
"""From a way to train, the peer's records and the round's base model, to an update."""


def honest(train: Train, records: Records, base: Tensor) -> Tensor:
    return train(records)


def noise(train: Train, records: Records, base: Tensor) -> Tensor:
    return torch.randn_like(base)


def flip_labels(train: Train, records: Records, base: Tensor) -> Tensor:
    return train(Records(records.x, 9 - records.y))  # Both built-in tasks have ten classes.


BEHAVIOURS: dict[str, Behaviour] = {"honest": honest, "noise": noise, "flip-labels": flip_labels}
