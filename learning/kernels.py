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


def standardise(x: Tensor, groups: int, eps: float, out: Tensor) -> Callable[[Tensor, Tensor], None]:
    """Group normalisation by record, place and channel, a layout in which PyTorch's is ten times slower.

    What it returns takes the gradient at `out`, and a tensor for that at `x`.
    """

    def means(values: Tensor) -> Tensor:
        sums = values.sum(1).view(len(x), groups, -1).mean(2).div_(x.shape[1])
        return sums.repeat_interleave(x.shape[2] // groups, 1)[:, None]

    def back(slope: Tensor, found: Tensor) -> None:
        along = means(torch.mul(slope, out, out=found))
        torch.sub(slope, means(slope), out=found).addcmul_(out, along, value=-1).mul_(scale)

    torch.sub(x, means(x), out=out)
    out.mul_(scale := means(out * out).add_(eps).rsqrt_())
    return back


def copier(out: Tensor, x: Tensor) -> Callable[[], object]:
    """What copies `x` to `out`. NumPy can take each run of the last axis as one item, which is faster."""
    if not (x.is_cpu and x.dtype == torch.float32 and x.stride(-1) == 1):
        return partial(out.copy_, x)
    return partial(np.copyto, *(each.numpy().view(f"V{4 * x.shape[-1]}") for each in (out, x)))


def multiplier(out: Tensor, left: Tensor, right: Tensor) -> Callable[[], object]:
    """What puts a matrix product in `out`. MKL is many times slower than NumPy at a narrow one of odd width."""
    width = out.shape[-1]
    if out.is_cpu and out.dtype == torch.float32 and width < 32 and width != 16 and left.numel() > 8 * _SMALL:
        return partial(_quiet_product, left.numpy(), right.numpy(), out=out.numpy())
    return partial(torch.mm if out.dim() == 2 else torch.bmm, left, right, out=out)


def _quiet_product(left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    with np.errstate(all="ignore"):
        np.matmul(left, right, out=out)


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


def margins_of(padding: Sizes | str, kernel: Sequence[int], dilation: Sizes = 1) -> list[int]:
    """A convolution's, low and high, from the last axis."""
    if isinstance(padding, str):
        spans = [gap * (size - 1) for size, gap in zip(kernel, spread(dilation, len(kernel)), strict=True)]
        pairs = [(span // 2, span - span // 2) if padding == "same" else (0, 0) for span in spans]
    else:
        pairs = [(margin, margin) for margin in spread(padding, len(kernel))]
    return [side for pair in reversed(pairs) for side in pair]


def padded(x: Tensor, margins: Sequence[int]) -> Tensor:
    return functional.pad(x, margins) if any(margins) else x
