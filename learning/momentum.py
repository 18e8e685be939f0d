"""FedAdam (Reddi et al., 2021): the aggregators take each round's mean update as a gradient for Adam."""

import numpy as np
import torch
from torch import Tensor

from .state import Model

KEEP_MEAN, KEEP_SQUARE, ADAPTIVITY = 0.9, 0.99, 1e-3


def adam(base: Model, plain: Model, moments: tuple[Tensor, ...], lr: float) -> tuple[Model, tuple[Tensor, ...]]:
    """The model in place of the rule's `plain` one, and the next moments. It has the same bits everywhere."""
    change = plain.weights - base.weights
    mean, square = moments or (torch.zeros_like(change), torch.zeros_like(change))
    mean = mean * KEEP_MEAN + change * (1 - KEEP_MEAN)
    square = square * KEEP_SQUARE + change * change * (1 - KEEP_SQUARE)
    root = torch.from_numpy(np.sqrt(square.numpy()))  # Torch's own is not always rounded correctly.
    trained = base.validation.network.trained  # Running statistics follow, and are only averaged.
    change[:trained] = (mean * lr / (root + ADAPTIVITY))[:trained]
    return base.moved(change), (mean, square)
