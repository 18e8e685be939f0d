"""The owner's validation set, as aggregators use it."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from .likelihood import calibrate
from .metrics import columns
from .records import Records, chunks
from .weights import Network

MIN_COLUMNS = 128  # Of the input. With fewer, mixing products costs as much as multiplying.
MAX_VALUES = 2**20  # Of a product.


class Pass(NamedTuple):
    logits: Tensor
    """In float64, with a row for each class."""
    product: Tensor | None
    """The outputs of the linear layer that the records go straight into, if there is one, as a flat vector.

    They are linear in the weights, and most of the work in many models. A mix of models gives the same mix of them.
    """


class Mix(NamedTuple):
    product: Tensor
    base: Tensor
    """That of the model which it will be compared with."""

    def fits(self, sample: Tensor) -> bool:
        """By its first values. Where it differs from the base by little more than rounding, it is of no use."""
        own, base = (torch.dist(product[: len(sample)], sample) for product in self)
        return bool(1000 * own < base)


class Validation:
    def __init__(self, network: Network, records: Records) -> None:
        self.network = network
        self.x, self.y = records.x, records.y

    def run(self, weights: Tensor, mix: Mix | None = None) -> Pass:
        """A model's outputs. `mix` is the product that these weights should give."""
        product = None

        def first(layer: nn.Linear, x: Tensor) -> Tensor | None:
            nonlocal product
            if layer.in_features < MIN_COLUMNS or len(x) * layer.out_features > MAX_VALUES:
                return None

            def multiplied(some: Tensor) -> Tensor:
                return functional.linear(some.flatten(1).to(layer.weight.dtype), layer.weight, layer.bias).flatten()

            product = mix.product if mix and mix.fits(multiplied(x[:8])) else multiplied(x)
            return product.view(len(x), -1)

        logits = columns(self.network.outputs(weights, self.x, first), self.y)
        return Pass(logits, product if product is not None and product.dtype == torch.float32 else None)

    def pull_back(self, weights: Tensor, slopes: Tensor) -> Tensor:
        """The gradient in the weights of a function whose gradient in the logits is `slopes`."""
        return self.network.pull_back(weights, self.x, slopes[-self._width :].T.float())

    @cached_property
    def blind_loss(self) -> float:
        """Of the best model that knows only how common each label is."""
        return calibrate(columns(torch.zeros(len(self.y), self._width), self.y), self.y).loss

    @cached_property
    def _width(self) -> int:
        """Of the outputs. A single logit stands for two classes, the first of them at 0."""
        return self.network.outputs(self.network.weights(), next(chunks(self.x, 2)))[0].numel()
