"""The owner's validation set, as aggregators use it."""

from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from .likelihood import calibrate
from .metrics import columns
from .products import Found, Key, Mix, Products
from .records import Records, chunks
from .weights import Network


class Pass(NamedTuple):
    logits: Tensor
    """In float64, with a row for each class."""
    products: Found


class Validation:
    def __init__(self, network: Network, records: Records) -> None:
        self.network = network
        self.x, self.y = records.x, records.y

    def run(self, weights: Tensor, known: Mapping[Key, Mix] = {}) -> Pass:
        """A model's outputs. `known` are the products that these weights would give."""
        with self._products.noted(known) as products:
            outputs = self.network.outputs(weights, self.x)
        return Pass(columns(outputs, self.y), products)

    def pull_back(self, weights: Tensor, slopes: Tensor) -> Tensor:
        """The gradient in the weights of a function whose gradient in the logits is `slopes`."""
        return self.network.pull_back(weights, self.x, slopes[-self._width :].T.float())

    @cached_property
    def _products(self) -> Products:
        self.network.staged(self.x)  # Its own trials are not to be watched.
        products = Products(self.network.module, self.x)
        products.narrow(self._trial)
        return products

    @cached_property
    def _width(self) -> int:
        """Of the outputs. A single logit stands for two classes, the first of them at 0."""
        return self._trial()[0].numel()

    def _trial(self) -> Tensor:
        return self.network.outputs(self.network.weights(), next(chunks(self.x, 2)))

    @cached_property
    def blind_loss(self) -> float:
        """Of the best model that knows only how common each label is."""
        return calibrate(columns(torch.zeros(len(self.y), self._width), self.y), self.y).loss
