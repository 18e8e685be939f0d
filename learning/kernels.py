"""Forms of PyTorch's layers that are faster on a CPU. Their results differ from its own by rounding alone."""

# pyright: reportPrivateImportUsage=false

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

Sizes = int | Sequence[int]

_SMALL = 2**12  # Below so many values, the number of calls matters more than their speed.
_ONE, _DOUBLING = torch.tensor([1, 2 / math.log(2)], dtype=torch.float32, device="cpu")


def tanh(x: Tensor, out: Tensor) -> Tensor:
    """As 1 - 2 / (exp(2x) + 1), which takes a third of the time and is within 2e-7."""
    if not (x.is_cpu and x.dtype == torch.float32 and x.numel() >= _SMALL):
        return torch.tanh(x, out=out)
    torch.mul(x, _DOUBLING, out=out).exp2_().add_(_ONE).reciprocal_()
    return torch.sub(_ONE, out, alpha=2, out=out)


def spread(sizes: Sizes, axes: int) -> list[int]:
    """One for each axis."""
    return [sizes] * axes if isinstance(sizes, int) else [*sizes] * (axes // len(sizes))


def plain_window(
    axes: int, kernel: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes, ceil_mode: bool
) -> tuple[list[int], list[int]] | None:
    """The kernel and the stride, if `max_pool` can pool with these options, and is the faster way."""
    kernel = spread(kernel, axes)
    plain = not (any(spread(padding, axes)) or max(spread(dilation, axes)) > 1 or ceil_mode)
    return (kernel, spread(stride or kernel, axes)) if plain and 1 < min(kernel) <= max(kernel) <= 4 else None


def max_pool(x: Tensor, kernel: Sequence[int], stride: Sequence[int]) -> Tensor:
    """Over the last axes, one at a time, with no record of where each maximum was."""
    for axis, size, step in zip(range(-len(kernel), 0), kernel, stride, strict=True):
        x, *others = windows(x, axis, size, step)
        for other in others:
            x = torch.maximum(x, other)
    return x


def windows(x: Tensor, axis: int, size: int, step: int) -> tuple[Tensor, ...]:
    """The first value of every window along an axis, the second, and so on."""
    return x.unfold(axis, size, step).unbind(-1)


def copier(out: Tensor, x: Tensor) -> Callable[[], object]:
    """What copies `x` to `out`. NumPy can take each run of the last axis as one item, which is faster."""
    if not (x.is_cpu and x.dtype == torch.float32 and x.stride(-1) == 1):
        return partial(out.copy_, x)
    return partial(np.copyto, *(each.numpy().view(f"V{4 * x.shape[-1]}") for each in (out, x)))


def _packed(x: Tensor) -> Tensor:
    if x.is_contiguous():
        return x
    copier(out := x.new_empty(x.shape), x)()
    return out


def patches(
    x: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    packed: Callable[[Tensor], Tensor] = _packed,
) -> Tensor:
    """What a convolution reads, by record, group, each axis of its output, and then the kernel with channels last.

    One axis is unfolded at a time, so that every copy moves long runs of memory. `packed` makes a tensor contiguous.
    """
    x = x.unflatten(1, (groups, -1)).movedim(2, -1)
    for size, step, gap in reversed([*zip(kernel, stride, dilation, strict=True)]):
        x = packed(x).unfold(-2, gap * (size - 1) + 1, step)[..., ::gap].mT.flatten(-2).movedim(-2, 2)
    return packed(x)


def channels_last(x: Tensor) -> Tensor:
    """With strides that say so even for one channel."""
    return x.to(memory_format=torch.channels_last) if x.dim() == 4 else x


def padded(x: Tensor, margins: Sequence[int]) -> Tensor:
    return functional.pad(x, margins) if any(margins) else x
