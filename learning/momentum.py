"""FedAdam (Reddi et al., 2021): the aggregators take each round's mean update as a gradient for Adam."""

import numpy as np
import torch

from .state import Model
from .vectors import Vector, slices

KEEP_MEAN, KEEP_SQUARE, ADAPTIVITY = 0.9, 0.99, 1e-3


def adam(base: Model, plain: Model, moments: tuple[Vector, ...], lr: float) -> tuple[Model, tuple[Vector, ...]]:
    """The model in place of the rule's `plain` one, and the next moments. It has the same bits everywhere."""
    weights, means, squares = (torch.empty(len(base.vector)) for _ in range(3))
    for part in slices(len(weights)):
        change = plain.vector[part] - (before := base.vector[part])
        mean, square = [moment[part] for moment in moments] or [torch.zeros_like(change)] * 2
        means[part] = mean * KEEP_MEAN + change * (1 - KEEP_MEAN)
        squares[part] = square * KEEP_SQUARE + change * change * (1 - KEEP_SQUARE)
        root = torch.from_numpy(np.sqrt(squares[part].numpy()))  # Torch's own is not always rounded correctly.
        trained = max(0, base.validation.network.trained - part.start)  # Running statistics are only averaged.
        change[:trained] = (means[part] * lr / (root + ADAPTIVITY))[:trained]
        weights[part] = before + change
    return Model(weights, base.validation), (means, squares)
