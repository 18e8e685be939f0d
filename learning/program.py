"""The forward and the backward pass of some stock layers, as lists of calls on fixed buffers.

No view is made and no memory is allocated while they run, so a pass can be small enough to stay in a CPU's cache.
"""

# pyright: reportPrivateImportUsage=false

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import _engine_run_backward
from torch.nn import functional

from . import kernels
from .layers import CONVOLUTIONS, shape_after, stock_forward, window_of
from .parts import Dense, Outer, channels_first

Call = Callable[[], object]


class Node(NamedTuple):
    """Values between two layers, and the gradient there."""

    value: Tensor
    slope: Tensor
    kept: bool = False
    """Whether the backward pass of the layer before reads the values, so that none may overwrite them."""


class Program:
    """For one number of records. It takes its buffers from `memory` in turn, and adds those that are lacking.

    `apart` says that each record's norm will be wanted, and not only the sum.
    """

    def __init__(self, layers: Sequence[nn.Module], like: Tensor, apart: bool, records: int, memory: list) -> None:
        self._like, self._apart, self._records, self._memory, self._used = like, apart, records, memory, 0
        self._forward: list[Call] = []
        self._backward: list[Call] = []
        self.parts: dict[Tensor, list[Dense | Outer]] = defaultdict(list)
        """After `backward`, each record's gradients, for every use of a trainable weight."""
        self.floats = 0
        """In its buffers, for each record."""
        self._given = self._new(like.shape[1:])
        x = Node(self._given, self._new(like.shape[1:]))
        for layer in layers:
            x = _BUILDERS.get(type(layer), Program._any)(self, layer, x)
        self._last = x

    def forward(self, x: Tensor, rows: Tensor) -> Tensor:
        """The outputs for these rows. Both passes need autograd to be off."""
        if x.dtype == self._given.dtype and x.device == self._given.device == rows.device:
            torch.index_select(x, 0, rows, out=self._given)
        else:
            self._given.copy_(x[rows])
        for call in self._forward:
            call()
        return self._last.value

    def backward(self, slopes: Tensor) -> None:
        self._last.slope.copy_(slopes)
        for call in self._backward:
            call()

    def _new(self, shape: Sequence[int], channels_last: bool = False) -> Tensor:
        if channels_last:
            return self._new((*shape[1:], shape[0])).movedim(-1, 1)
        self.floats += math.prod(shape)
        return self._take(self._records, *shape)[: self._records]

    def _take(self, *shape: int) -> Tensor:
        if self._used == len(self._memory):
            self._memory.append(self._like.new_zeros(shape))
        self._used += 1
        return self._memory[self._used - 1]

    def _node(self, shape: Sequence[int], channels_last: bool = False) -> Node:
        return Node(self._new(shape, channels_last), self._new(shape, channels_last))

    def _do(self, function: Callable, *args: Any, **kwargs: Any) -> None:
        self._forward.append(partial(function, *args, **kwargs))

    def _undo(self, *calls: Call) -> None:
        """Adds to the start of the backward pass, unless no weight before this point has a use for it."""
        if self.parts:
            self._backward[:0] = calls

    def _note(self, weight: Tensor | None, part: Dense | Outer, *calls: Call) -> None:
        if weight is not None and weight.requires_grad:
            self.parts[weight].append(part)
            self._undo(*calls)

    def _note_sum(self, weight: Tensor | None, values: Tensor) -> None:
        """For a weight whose gradient is the sum of the values over their second axis."""
        if values.shape[1] == 1:
            return self._note(weight, Dense(values[:, 0]))
        sums = self._new(values.shape[2:])
        self._note(weight, Dense(sums), partial(torch.sum, values, 1, out=sums))

    def _laid_out(self, x: Node, channels_last: bool = False, margins: Sequence[int] = ()) -> Node:
        """`x` in that order in memory, with margins of zeros, which are listed from the last axis."""
        if not any(margins) and (x.value[:1].movedim(1, -1) if channels_last else x.value[:1]).is_contiguous():
            return x
        shape, inner = [*x.value.shape[1:]], []
        for axis, (low, high) in enumerate(zip(margins[::2], margins[1::2], strict=True), 1):
            inner.insert(0, slice(low, low + shape[-axis]))
            shape[-axis] += low + high
        y = self._node(shape, channels_last)  # Nothing writes to the margins.
        self._do(y.value[..., *inner].copy_, x.value)
        self._undo(partial(x.slope.copy_, y.slope[..., *inner]))
        return y

    def _multiply(self, layer: Any, matrix: Tensor, x: Tensor, y: Node, arrange: Any = None) -> None:
        """Along the last axis, with the layer's bias."""
        rows, out = x.view(-1, x.shape[-1]), y.value.view(-1, len(matrix))
        self._forward.append(kernels.multiplier(out, rows, matrix.T))
        if layer.bias is not None:
            self._do(out.add_, layer.bias.detach())
        left, right = (side.view(self._records, -1, side.shape[-1]) for side in (y.slope, x))
        part = Outer(y.slope, x) if x.dim() == 2 else Outer(left, right, arrange)
        if self._apart and not part.is_cheap():
            each = self._new(matrix.shape)
            self._note(layer.weight, Dense(each.flatten(1), arrange), kernels.multiplier(each, left.mT, right))
        else:
            self._note(layer.weight, part)
        self._note_sum(layer.bias, left)

    def _linear(self, layer: nn.Linear, x: Node) -> Node:
        x, weight = self._laid_out(x), layer.weight.detach()
        y = self._node((*x.value.shape[1:-1], len(weight)))
        self._undo(partial(torch.mm, y.slope.view(-1, len(weight)), weight, out=x.slope.view(-1, weight.shape[1])))
        self._multiply(layer, weight, x.value, y)
        return y

    def _convolution(self, layer: Any, x: Node) -> Node:
        """As a linear layer on the input's patches, which the records' gradients need anyway."""

        def packed(runs: Tensor) -> Tensor:
            if not (runs[:1].is_contiguous() and runs.numel() == stages[-1].numel()):
                stages.append(self._new(runs.shape[1:]))
                self._forward.append(kernels.copier(stages[-1], runs))
                return stages[-1]
            return runs

        kernel = layer.weight.shape[2:]
        x = self._laid_out(x, True, kernels.margins_of(layer.padding, kernel))
        stages, stride = [x.value], kernels.spread(layer.stride, len(kernel))
        weight = layer.weight.detach().movedim(1, -1)
        if not weight.is_contiguous():
            self._do((ordered := self._take(*weight.shape)).copy_, weight)
            weight = ordered
        matrix, patches = weight.flatten(1), kernels.patches(x.value, kernel, stride, layer.dilation, 1, packed)[:, 0]
        y = self._node((*patches.shape[1:-1], len(matrix)))
        if self.parts:
            left, right = y.slope.flatten(1, -2), patches.flatten(1, -2)
            spent = self._apart and not Outer(left, right).is_cheap() and len(stages) > 1
            spread = patches if spent else self._new(patches.shape[1:])
            self._undo(
                kernels.multiplier(spread.view(-1, matrix.shape[1]), y.slope.view(-1, len(matrix)), matrix),
                x.slope.zero_,
                *_unpatching(spread.unflatten(-1, (*kernel, -1)), x.slope.movedim(1, -1), stride),
            )
        self._multiply(layer, matrix, patches, y, channels_first(layer.weight.shape))
        return Node(y.value.movedim(-1, 1), y.slope.movedim(-1, 1))

    def _max_pool(self, layer: nn.Module, x: Node) -> Node:
        """One axis at a time. As in PyTorch, the gradient goes to the first of equal maxima."""
        if not (window := window_of(layer)):
            return self._any(layer, x)
        for axis, size, step in reversed([*zip(range(2, x.value.dim()), *window, strict=True)]):
            (best, *others), (first, *rest) = (kernels.windows(each, axis, size, step) for each in x[:2])
            y, wins = self._node(best.shape[1:], True), [self._new(best.shape[1:], True) for _ in others]
            calls: list[Call] = []
            for other, won in zip(others, wins, strict=True):
                self._do(torch.gt, other, best, out=won)
                self._do(torch.maximum, best, other, out=(best := y.value))
                left = y.slope if calls else first
                calls[:0] = partial(won.mul_, y.slope), partial(torch.sub, y.slope, won, out=left)
            self._undo(x.slope.zero_, *calls, *map(partial, [each.add_ for each in rest], wins))
            x = y
        return x

    def _activation(self, layer: nn.Module, x: Node) -> Node:
        y = x.value
        if x.kept:
            y = self._new(y.shape[1:], not y[:1].is_contiguous())
        if type(layer) is nn.Tanh:
            self._do(kernels.tanh, x.value, y)
            self._undo(partial(torch.ops.aten.tanh_backward.grad_input, x.slope, y, grad_input=x.slope))
        else:
            self._do(torch.clamp_min, x.value, 0, out=y)
            self._undo(partial(torch.ops.aten.threshold_backward.grad_input, x.slope, y, 0, grad_input=x.slope))
        return Node(y, x.slope, kept=True)

    def _normalisation(self, layer: Any, x: Node) -> Node:
        grouped = type(layer) is nn.GroupNorm
        shape = (x.value.shape[1],) if grouped else layer.normalized_shape

        def flat(node: Node) -> list[Tensor]:
            return [(t.movedim(1, -1) if grouped else t).view(self._records, -1, math.prod(shape)) for t in node[:2]]

        if grouped:
            given, slopes = flat(self._laid_out(x, True))
            out, own = flat(x := self._node(x.value.shape[1:], True)._replace(kept=True))
            backs: deque[Callable] = deque(maxlen=1)
            self._do(lambda: backs.append(kernels.standardise(given, layer.num_groups, layer.eps, out)))
            self._undo(lambda: backs.pop()(own, slopes))
        else:
            x = self._by_autograd(lambda x: functional.layer_norm(x, shape, eps=layer.eps), x, x.value.shape[1:])
        if layer.weight is None:
            return x
        weight, y = layer.weight.detach().view(-1), self._node(x.value.shape[1:], grouped)
        (x_value, x_slope), (value, slope) = flat(x), flat(y)
        self._undo(partial(torch.mul, slope, weight, out=x_slope))
        self._do(torch.mul, x_value, weight, out=value)
        if layer.bias is not None:
            self._do(value.add_, layer.bias.detach().view(-1))
        self._note_sum(layer.bias, slope)
        self._note_sum(layer.weight, products := self._new(value.shape[1:]))
        self._undo(partial(torch.mul, x_value, slope, out=products))
        return y

    def _reshape(self, layer: nn.Module, x: Node) -> Node:
        x = self._laid_out(x)
        shape = layer.forward(x.value).shape
        return Node(x.value.view(shape), x.slope.view(shape), x.kept)

    def _any(self, layer: nn.Module, x: Node) -> Node:
        shape, channels_last = shape_after(layer, x.value), not x.value[:1].is_contiguous()
        return self._by_autograd(partial(stock_forward, layer), x, shape, channels_last)

    def _by_autograd(self, run: Callable, x: Node, shape: Sequence[int], channels_last: bool = False) -> Node:
        y, ends, wanted = self._node(shape, channels_last), [], bool(self.parts)

        def there() -> None:
            with torch.set_grad_enabled(wanted):
                given = x.value.data.requires_grad_(wanted)
                ends[:] = given, run(given)
            y.value.copy_(ends[1])

        def back() -> None:  # Given the slopes, `torch.autograd.grad` would import sympy, which takes over a second.
            x.slope.copy_(_engine_run_backward((ends.pop(),), (y.slope,), False, False, (ends.pop(),), False, False)[0])

        self._do(there)
        self._undo(back)
        return y


def _unpatching(slopes: Tensor, summed: Tensor, stride: Sequence[int]) -> list[Call]:
    """Adds slopes, by record, place, kernel and channel, to those of the input that the patches were read from.

    Windows no wider than the stride do not overlap, so one call takes so much of the kernel.
    """
    axes, calls = len(stride), []
    kernel = slopes.shape[1 + axes : -1]
    for starts in itertools.product(*(range(0, size, step) for size, step in zip(kernel, stride, strict=True))):
        source, target = slopes, summed
        for axis, (start, size, step) in enumerate(zip(starts, kernel, stride, strict=True), 1):
            width, span = min(step, size - start), step * (slopes.shape[axis] - 1)
            source = source.narrow(axes + axis, start, width)
            target = target.narrow(axis, start, span + width).unfold(axis, width, step)
        calls.append(partial(target.movedim(1 + axes, -1).add_, source))
    return calls


_BUILDERS: dict[type, Callable[[Program, Any, Node], Node]] = {
    nn.Linear: Program._linear,
    **dict.fromkeys(CONVOLUTIONS, Program._convolution),
    **dict.fromkeys((nn.MaxPool1d, nn.MaxPool2d), Program._max_pool),
    **dict.fromkeys((nn.ReLU, nn.Tanh), Program._activation),
    **dict.fromkeys((nn.GroupNorm, nn.LayerNorm), Program._normalisation),
    **dict.fromkeys((nn.Flatten, nn.Unflatten), Program._reshape),
}
