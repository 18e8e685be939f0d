"""What a model's linear layers make of the raw inputs.

That is linear in the weights, and in many models most of the work. So a mix of models needs no such product of its own.
"""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from torch import Tensor, nn, strided
from torch.nn import functional

from .features import _replaced
from .records import Inputs, arguments

MIN_COLUMNS = 128  # Of the input. With fewer, mixing costs as much as multiplying.
MAX_VALUES = 2**19

Found = Mapping[Hashable, Tensor]


class Products:
    def __init__(self, module: nn.Module, x: Inputs) -> None:
        layers = (part for part in module.modules() if type(part) is nn.Linear and "forward" not in vars(part))
        self._layers = [layer for layer in layers if layer.in_features >= MIN_COLUMNS and layer.weight.requires_grad]
        self._inputs = {part.untyped_storage().data_ptr() for part in arguments(x)}

    @contextmanager
    def noted(self, known: Found) -> Iterator[Found]:
        """Each product of a part of `x` with a layer's weight, unless it can be taken from `known`."""
        found: dict[Hashable, Tensor] = {}

        def forward(layer: nn.Linear, input: Tensor) -> Tensor:
            if input.dim() < 2 or input.layout != strided or input.untyped_storage().data_ptr() not in self._inputs:
                return functional.linear(input, layer.weight, layer.bias)
            key = id(layer), input.data_ptr(), input.shape, input.stride()
            if (product := known.get(key)) is None or not _fits(product, input, layer.weight):
                product = functional.linear(input, layer.weight).flatten()
                if sum(each.numel() for each in (*found.values(), product)) <= MAX_VALUES:
                    found[key] = product
            product = product.view(*input.shape[:-1], -1)
            return product.clone() if layer.bias is None else product + layer.bias  # What follows may work in place.

        with _replaced({layer: partial(forward, layer) for layer in self._layers}):
            yield found


def _fits(product: Tensor, input: Tensor, weight: Tensor) -> bool:
    """On a few records. A mix may have lost its digits, and some models change their weights as they run."""
    sample = functional.linear(input[:2], weight).flatten()
    return bool((product[: len(sample)] - sample).abs().max() <= 2e-5 * sample.abs().max())
