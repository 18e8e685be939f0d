"""Each record's gradient of a convolution's weight, in any number of dimensions."""

import torch
from torch import Tensor

from ..learning.kernels import Sizes, margins_of, padded, patches, spread
from ..learning.parts import Dense, channels_first

_PATCH_FLOATS = {"cpu": 2**19, "cuda": 2**28}  # Patches are copied this many at a time: on a CPU, to stay in the cache.


def gradients(
    x: Tensor, back: Tensor, shape: torch.Size, stride: Sizes, padding: Sizes | str, dilation: Sizes, groups: int
) -> Dense:
    """From the layer's input and the gradient at its output."""
    kernel, axes = shape[2:], len(shape) - 2
    stride, dilation = spread(stride, axes), spread(dilation, axes)
    x = padded(x, margins_of(padding, kernel, dilation))
    grouped = back.flatten(2).unflatten(1, (groups, -1))
    each = x.new_empty(*grouped.shape[:3], shape[1:].numel())
    records = max(1, _PATCH_FLOATS[x.device.type] // (groups * grouped.shape[3] * each.shape[3]))
    for some, their, out in zip(x.split(records), grouped.split(records), each.split(records), strict=True):
        torch.matmul(their, patches(some, kernel, stride, dilation, groups).flatten(2, -2), out=out)
    return Dense(each.flatten(1), channels_first(shape))
