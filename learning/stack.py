"""A model that is only a sequence of stock layers, run without calling it.

No layer mixes records, so DP needs no `vmap`. Nobody's code sees what passes between the layers, so they can take any
layout and the fastest kernels.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from .layers import forward, pooled_first, shape_after
from .program import Program
from .reading import layers_of

CACHE_FLOATS = 2**22  # On a CPU, a pass over so many values in all stays in the cache.
MAX_FLOATS = 2**24
_PROGRAMS = 256  # The sizes of Poisson batches vary.


class Stack:
    def __init__(self, layers: Sequence[nn.Module], like: Tensor, apart: bool) -> None:
        layers = pooled_first(layers)
        self._layers, self._like, self._memory = layers, like, list[Tensor]()
        self._build = partial(Program, layers, like, apart)
        self._programs: dict[int, Program] = {}
        weights = sum(weight.numel() for layer in layers for weight in layer.parameters())
        self._room = min(max(CACHE_FLOATS, 4 * weights), MAX_FLOATS)  # Every pass reads all the weights.

    @torch.no_grad()
    def outputs(self, x: Tensor) -> Tensor:
        for layer in self._layers:
            x = forward(layer, x)
        return x

    def program(self, records: int) -> Program:
        """All share their buffers, so one's results last until the next runs."""
        if records not in self._programs:
            if not self._memory or records > len(self._memory[0]):
                self._programs, self._memory = {}, []
                self._build(records + records // 8, memory := [])  # Whole, or not at all if memory runs out.
                self._memory = memory
            if len(self._programs) == _PROGRAMS:
                del self._programs[next(iter(self._programs))]
            self._programs[records] = self._build(records, self._memory)
        return self._programs[records]

    @torch.no_grad()
    def add_gradients(
        self,
        x: Tensor,
        rows: Tensor,
        slopes: Callable[[Tensor], Tensor],
        totals: Mapping[Tensor, Tensor],
        factor: float,
    ) -> None:
        """Adds to each weight's total a multiple of these rows' gradients, given the `slopes` at their outputs."""
        program = self.program(rows.shape[0])
        program.backward(slopes(program.forward(x, rows)))
        for weight, parts in program.parts.items():
            for part in parts:
                part.add_to(totals[weight], factor)

    @cached_property
    def split(self) -> "tuple[nn.Linear, Stack] | None":
        """The linear layer that the flattened input goes into, if it does, and the layers after it."""
        x = self._like
        for place, layer in enumerate(self._layers):
            if type(layer) is nn.Linear and x.dim() == 2:
                return layer, Stack(self._layers[place + 1 :], x.new_empty(0, len(layer.weight)), False)
            if type(layer) not in (nn.Flatten, nn.Unflatten):
                break
            x = layer.forward(x)
        return None

    @cached_property
    def floats(self) -> int:
        """What a program keeps for each record."""
        return self._build(1, []).floats

    @cached_property
    def training_size(self) -> int:
        """Records in a pass on a CPU."""
        return max(1, self._room // self.floats)

    @cached_property
    def scoring_size(self) -> int:
        x, widest = self._like, 1
        for layer in self._layers:
            x = x.new_empty(0, *shape_after(layer, x))
            widest = max(widest, x.shape[1:].numel())
        return max(1, self._room // (8 * widest))


_STACKS: WeakKeyDictionary[nn.Module, dict[bool, tuple[list, Stack]]] = WeakKeyDictionary()


def stack_of(model: nn.Module, given: Sequence[Tensor], apart: bool = False) -> Stack | None:
    """The model as a stack, if it is one for arguments like these. It is kept while the model stays the same.

    `apart` is for each record's norm. A stack would write out the gradients of a weight that it uses twice.
    """
    if not (layers := layers_of(model, given)):
        return None
    like = given[0].new_empty(0, *given[0].shape[1:])
    weights = [(id(w), w.data_ptr(), w.requires_grad) for layer in layers for w in layer.parameters(recurse=False)]
    used = {each for each, *_ in weights}
    if not used <= set(map(id, model.parameters())) or (apart and len(used) < len(weights)):
        return None
    options = [value for layer in layers for value in vars(layer).values() if type(value) in (int, str, tuple, list)]
    mark = [layers, options, weights, like.shape, like.dtype, like.device]
    if model in layers:  # It would keep itself alive.
        return Stack(layers, like, apart)
    kept = _STACKS.setdefault(model, {})
    if apart not in kept or kept[apart][0] != mark:
        kept[apart] = mark, Stack(layers, like, apart)
    return kept[apart][1]
