"""The owner's validation set, as aggregators use it."""

from collections.abc import Hashable, Mapping
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from .likelihood import calibrate
from .metrics import columns
from .products import Found, Mix, Products
from .records import Records
from .weights import Network


class Pass(NamedTuple):
    logits: Tensor
    """In float64, with a row for each class."""
    products: Found


class Validation:
    def __init__(self, network: Network, records: Records) -> None:
        self.network = network
        self.x, self.y = records.x, records.y
        self._products, self._width = Products(network.module, self.x), 0

    def run(self, weights: Tensor, known: Mapping[Hashable, Mix] = {}) -> Pass:
        """A model's outputs. `known` are the products that these weights would give."""
        self.network.staged(self.x)  # Its trials are not to be watched.
        with self._products.noted(known) as products:
            outputs = self.network.outputs(weights, self.x)
        self._width = outputs[0].numel()  # A single logit stands for two classes, the first of them at 0.
        return Pass(columns(outputs, self.y), products)

    def pull_back(self, weights: Tensor, slopes: Tensor) -> Tensor:
        """The gradient in the weights of a function whose gradient in the logits is `slopes`."""
        return self.network.pull_back(weights, self.x, slopes[-self._width :].T.float())

    @cached_property
    def blind_loss(self) -> float:
        """Of the best model that knows only how common each label is."""
        return calibrate(columns(torch.zeros(len(self.y), self._width), self.y), self.y).loss
