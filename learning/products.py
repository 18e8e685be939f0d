"""What a model's linear layers make of the raw inputs.

That is linear in the weights, and in many models most of the work. So a mix of models needs no such product of its own.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from .features import _replaced
from .records import Inputs, arguments

MIN_COLUMNS = 128  # Of the input. With fewer, mixing costs as much as multiplying.
MAX_VALUES = 2**19

Key = tuple[object, ...]
Found = Mapping[Key, Tensor]


class Mix(NamedTuple):
    product: Tensor
    base: Tensor
    """That of the model which it will be compared with."""

    def fits(self, input: Tensor, weight: Tensor) -> bool:
        """On a few records. It may differ from the base by rounding alone, and some models change their own weights."""
        count = len(sample := functional.linear(input[:8], weight).flatten())
        return bool(1000 * torch.dist(self.product[:count], sample) < torch.dist(self.base[:count], sample))


class Products:
    def __init__(self, module: nn.Module, x: Inputs) -> None:
        layers = (part for part in module.modules() if type(part) is nn.Linear and "forward" not in vars(part))
        self._layers = [layer for layer in layers if layer.in_features >= MIN_COLUMNS and layer.weight.requires_grad]
        self._inputs = {part.untyped_storage().data_ptr() for part in arguments(x)}

    def narrow(self, trial: Callable[[], object]) -> None:
        """Leave alone the layers that get no raw input in a trial pass."""
        with self.noted({}) as found:
            trial()
        self._layers = [layer for layer in self._layers if any(key[0] is layer for key in found)]

    @contextmanager
    def noted(self, known: Mapping[Key, Mix]) -> Iterator[Found]:
        """Each product of a part of `x` with a layer's weight, unless it can be taken from `known`."""
        found: dict[Key, Tensor] = {}

        def forward(layer: nn.Linear, input: Tensor) -> Tensor:
            if not self._is_raw(input):
                return functional.linear(input, layer.weight, layer.bias)
            key = layer, input.data_ptr(), input.shape, input.stride()
            if (mix := known.get(key)) and mix.fits(input, layer.weight):
                product = mix.product
            else:
                product = functional.linear(input, layer.weight).flatten()
                if sum(each.numel() for each in (*found.values(), product)) <= MAX_VALUES:
                    found[key] = product
            product = product.view(*input.shape[:-1], -1)
            return product.clone() if layer.bias is None else product + layer.bias  # What follows may work in place.

        with _replaced({layer: partial(forward, layer) for layer in self._layers}):
            yield found

    def _is_raw(self, x: Tensor) -> bool:
        return x.dim() > 1 and x.layout == torch.strided and x.untyped_storage().data_ptr() in self._inputs
