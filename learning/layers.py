"""The stock layers that treat the records of a batch apart."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from . import kernels

CONVOLUTIONS = {nn.Conv1d: torch.conv1d, nn.Conv2d: torch.conv2d}
_RISING = {nn.ReLU, nn.Tanh, nn.Sigmoid}
_ELEMENTWISE = {
    *_RISING,
    *(nn.Identity, nn.Dropout, nn.LeakyReLU, nn.ELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish, nn.Softplus),
    *(nn.ReLU6, nn.Hardtanh, nn.Hardswish),
}
_SPATIAL = {
    **dict.fromkeys((nn.Conv1d, nn.MaxPool1d, nn.AvgPool1d, nn.AdaptiveAvgPool1d, nn.Dropout1d), 1),
    **dict.fromkeys((nn.Conv2d, nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d, nn.Dropout2d), 2),
}
_SAME_SHAPE = {*_ELEMENTWISE, nn.Dropout1d, nn.Dropout2d, nn.GroupNorm, nn.LayerNorm, nn.LogSoftmax}
_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_CALLING = "__call__", "_call_impl", "__getattr__", "__getattribute__"
_PATCHES = {"forward", "_call_impl", "_conv_forward", "weight"}


def is_bare(module: nn.Module) -> bool:
    """Whether a call runs its class's `forward` and nothing else, with ordinary weights."""
    own, kind = vars(module), type(module)
    if any(getattr(kind, name) is not getattr(nn.Module, name) for name in _CALLING) or _PATCHES & own.keys():
        return False
    if own["_buffers"] or any(own[hooks] or getattr(nn.modules.module, f"_global{hooks}") for hooks in _HOOKS):
        return False
    return all(w is None or (type(w) is nn.Parameter and not w._backward_hooks) for w in own["_parameters"].values())


def axes_after(layer: Any, axes: int, device: torch.device) -> int:
    """Of a batch, or 0 unless the layer is known to keep its records apart along the first."""
    kind = type(layer)
    if kind in _SPATIAL and device.type != "cpu":  # cuDNN is faster than these forms.
        return 0
    if kind in CONVOLUTIONS and (layer.groups != 1 or layer.padding_mode != "zeros" or max(layer.dilation) > 1):
        return 0
    if kind in _SPATIAL:
        return axes if axes == _SPATIAL[kind] + 2 and not getattr(layer, "return_indices", False) else 0
    if kind is nn.Flatten:
        start, end = layer.start_dim % axes, layer.end_dim % axes
        return axes - end + start if 0 < start <= end else 0
    if kind is nn.Unflatten:
        return axes + len(layer.unflattened_size) - 1 if isinstance(layer.dim, int) and layer.dim % axes else 0
    if kind is nn.LogSoftmax:
        return axes if (layer.dim or 0) % axes else 0
    if kind is nn.LayerNorm:
        return axes if axes > len(layer.normalized_shape) else 0
    return axes if kind in _ELEMENTWISE or (kind in (nn.Linear, nn.GroupNorm) and axes > 1) else 0


def shape_after(layer: nn.Module, x: Tensor) -> torch.Size:
    """Of one record. It draws nothing at random."""
    return (x if type(layer) in _SAME_SHAPE else layer.forward(x[:0])).shape[1:]


def pooled_first(layers: Sequence[nn.Module]) -> list[nn.Module]:
    """A rising function after max-pooling gives the same as before it, from fewer values."""
    ordered: list[nn.Module] = []
    for layer in layers:
        ordered.insert(len(ordered) - bool(ordered and type(ordered[-1]) in _RISING and window_of(layer)), layer)
    return ordered


def window_of(layer: Any) -> tuple[Sequence[int], Sequence[int]] | None:
    """The kernel and the stride of a max-pooling layer with no other options."""
    if type(layer) in (nn.MaxPool1d, nn.MaxPool2d):
        options = layer.kernel_size, layer.stride, layer.padding, layer.dilation
        return kernels.plain_window(_SPATIAL[type(layer)], *options, layer.ceil_mode)
    return None


def forward(layer: Any, x: Tensor) -> Tensor:
    """The layer's outputs, in any layout. `x` stays as it is."""
    if convolve := CONVOLUTIONS.get(type(layer)):
        padding = layer.padding
        if layer.in_channels <= 4:  # With so few, oneDNN is slow at the margins.
            x, padding = kernels.padded(x, kernels.margins_of(padding, layer.weight.shape[2:])), 0
        return convolve(x, kernels.channels_last(layer.weight), layer.bias, layer.stride, padding)
    if window := window_of(layer):
        return kernels.max_pool(x, *window)
    if type(layer) is nn.GroupNorm and x.dim() > 2 and not x.is_contiguous():
        out = x.new_empty((x := x.movedim(1, -1)).shape)
        kernels.standardise(x.flatten(1, -2), layer.num_groups, layer.eps, out.flatten(1, -2))
        out = out if layer.weight is None else out.mul_(layer.weight)
        return (out if layer.bias is None else out.add_(layer.bias)).movedim(-1, 1)
    if type(layer) is nn.Tanh:
        return kernels.tanh(x, torch.empty_like(x))
    return stock_forward(layer, x)


def stock_forward(layer: nn.Module, x: Tensor) -> Tensor:
    """By PyTorch's own code. `x` stays as it is."""
    return layer.forward(x.clone() if vars(layer).get("inplace") else x)
