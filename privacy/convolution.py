"""Each record's gradient of a convolution's weight, in any number of dimensions."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .parts import Dense

_PATCH_FLOATS = {"cpu": 2**18, "cuda": 2**28}  # Patches are copied this many at a time: on a CPU, to stay in the cache.

Sizes = int | Sequence[int]


def gradients(
    x: Tensor, back: Tensor, shape: torch.Size, stride: Sizes, padding: Sizes | str, dilation: Sizes, groups: int
) -> Dense:
    """From the layer's input and the gradient at its output."""
    kernel, axes = shape[2:], len(shape) - 2

    def spread(sizes: Sizes) -> list[int]:
        return [sizes] * axes if isinstance(sizes, int) else [*sizes] * (axes // len(sizes))

    spans = [gap * (size - 1) for size, gap in zip(kernel, spread(dilation), strict=True)]
    if isinstance(padding, str):
        margins = [(span // 2, span - span // 2) if padding == "same" else (0, 0) for span in spans]
    else:
        margins = [(margin, margin) for margin in spread(padding)]
    if any(flat := [side for margin in reversed(margins) for side in margin]):
        x = torch.nn.functional.pad(x, flat)
    # With channels last, a patch is a few long runs of memory.
    patches = x.movedim(1, -1).contiguous().unflatten(-1, (groups, -1))
    for axis, (span, step, gap) in enumerate(zip(spans, spread(stride), spread(dilation), strict=True), 1):
        patches = patches.unfold(axis, span + 1, step)[..., ::gap]
    patches = patches.movedim((axes + 1, axes + 2), (1, -1))  # record, group, place, kernel, channel
    grouped = back.flatten(2).unflatten(1, (groups, -1))
    each = x.new_empty(*grouped.shape[:3], shape[1:].numel())
    records = max(1, _PATCH_FLOATS[x.device.type] // patches[0].numel())
    for some, their, out in zip(patches.split(records), grouped.split(records), each.split(records), strict=True):
        torch.matmul(their, some.reshape(len(some), groups, grouped.shape[3], -1), out=out)
    return Dense(each.flatten(1), lambda values: values.unflatten(-1, (shape[0], *kernel, -1)).movedim(-1, -1 - axes))
