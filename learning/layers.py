"""The stock layers that treat the records of a batch apart, and models that are only a sequence of them."""

# pyright: reportPrivateImportUsage=false

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _has_any_global_hook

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
SAME_SHAPE = {*_ELEMENTWISE, nn.Dropout1d, nn.Dropout2d}
_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"


def layers_of(model: nn.Module, given: Sequence[Tensor]) -> list[nn.Module] | None:
    """Layers that give the model's outputs, or None. Only the arguments' number, axes, type and device matter."""
    if len(given) != 1 or not given[0].is_floating_point() or _has_any_global_hook():
        return None
    layers, axes = [], given[0].dim()
    for layer in _opened(model):
        if not _is_stock(layer) or not (axes := _axes_after(layer, axes)):
            return None
        if type(layer) in _SPATIAL and not given[0].is_cpu:  # cuDNN is faster.
            return None
        sooner = layers and type(layers[-1]) in _RISING and window_of(layer)  # That leaves the other fewer values.
        layers.insert(len(layers) - bool(sooner), layer)
    return layers


def _opened(module: nn.Module) -> Iterator[nn.Module]:
    if type(module) is nn.Sequential and _is_stock(module):
        for inner in module:
            yield from _opened(inner)
    else:
        yield module


def _is_stock(module: nn.Module) -> bool:
    own, weights = vars(module), module.parameters(recurse=False)
    if "forward" in own or "weight" in own or any(own[hooks] for hooks in _HOOKS):
        return False
    return all(type(weight) is nn.Parameter and not weight._backward_hooks for weight in weights)


def _axes_after(layer: Any, axes: int) -> int:
    """Of a batch, or 0 unless the layer is known to keep its records apart along the first."""
    kind = type(layer)
    if kind in CONVOLUTIONS and (layer.groups != 1 or layer.padding_mode != "zeros" or max(layer.dilation) > 1):
        return 0
    if kind in _SPATIAL:
        return axes if axes == _SPATIAL[kind] + 2 and not getattr(layer, "return_indices", False) else 0
    if kind is nn.Flatten:
        start, end = layer.start_dim % axes, layer.end_dim % axes
        return axes - end + start if 0 < start <= end else 0
    if kind is nn.Unflatten:
        return axes + len(layer.unflattened_size) - 1 if isinstance(layer.dim, int) and layer.dim % axes else 0
    if kind is nn.LayerNorm:
        return axes if axes > len(layer.normalized_shape) else 0
    return axes if kind in _ELEMENTWISE or (kind in (nn.Linear, nn.GroupNorm) and axes > 1) else 0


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
            x, padding = kernels.padded(x, layer._reversed_padding_repeated_twice), 0
        return convolve(x, kernels.channels_last(layer.weight), layer.bias, layer.stride, padding)
    if window := window_of(layer):
        return kernels.max_pool(x, *window)
    if type(layer) is nn.Tanh:
        return kernels.tanh(x, torch.empty_like(x))
    return layer.forward(x.clone() if vars(layer).get("inplace") else x)
