"""The sum of per-record gradients, each clipped, from one forward and one backward pass.

A layer's input and the gradient at its output determine each record's gradient of its weights (Goodfellow, 2015).
"""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..common.errors import BadInput

_PATCH_FLOATS = 2**18  # A convolution's patches are copied this many at a time, to stay in the cache.


class _PerRecord(NamedTuple):
    """Record i's gradient of one weight is `arrange(outer(left[i], right[i]))`, up to a reshape."""

    left: Tensor
    right: Tensor
    arrange: Callable[[Tensor], Tensor] = lambda total: total


def _written_out(gradients: Tensor) -> _PerRecord:
    return _PerRecord(gradients.new_ones(len(gradients), 1), gradients.flatten(1))


def _linear(layer: nn.Linear, x: Tensor, back: Tensor) -> dict[str, _PerRecord]:
    if x.dim() == 2:
        return {"weight": _PerRecord(back, x), "bias": _written_out(back)}
    x, back = x.flatten(1, -2), back.flatten(1, -2)
    return {"weight": _written_out(back.mT @ x), "bias": _written_out(back.sum(1))}


def _conv2d(layer: nn.Conv2d, x: Tensor, back: Tensor) -> dict[str, _PerRecord]:
    if any(padding := layer._reversed_padding_repeated_twice):
        x = nn.functional.pad(x, padding, "constant" if layer.padding_mode == "zeros" else layer.padding_mode)
    # With channels last, a patch is a few long runs of memory.
    patches = x.permute(0, 2, 3, 1).contiguous().unflatten(3, (layer.groups, -1))
    for axis, size, stride, gap in zip((1, 2), layer.kernel_size, layer.stride, layer.dilation, strict=True):
        patches = patches.unfold(axis, gap * (size - 1) + 1, stride)[..., ::gap]
    patches = patches.permute(0, 3, 1, 2, 5, 6, 4)  # record, group, place (2), kernel (2), channel
    back = back.flatten(2)
    grouped = back.unflatten(1, (layer.groups, -1))
    each = x.new_empty(*grouped.shape[:3], layer.weight[0].numel())
    records = max(1, _PATCH_FLOATS // patches[0].numel())
    for some, their, out in zip(patches.split(records), grouped.split(records), each.split(records), strict=True):
        torch.matmul(their, some.reshape(len(some), layer.groups, back.shape[2], -1), out=out)
    shape = (layer.out_channels, *layer.kernel_size, -1)
    weight = _written_out(each)._replace(arrange=lambda total: total.view(shape).permute(0, 3, 1, 2))
    return {"weight": weight, "bias": _written_out(back.sum(2))}


_KINDS: dict[type, Callable[[Any, Tensor, Tensor], dict[str, _PerRecord]]] = {nn.Linear: _linear, nn.Conv2d: _conv2d}


def clipped_sum(model: nn.Module, x: Tensor, y: Tensor, clip: float) -> list[Tensor]:
    """For each of the model's parameters, the sum of the records' cross-entropy gradients, each cut to norm `clip`.

    A record whose gradient or its norm is not finite counts as zero. So does a frozen or unused parameter.
    """
    if not 0 < clip < torch.inf:
        raise BadInput(f"The clip norm must be a positive number, and is {clip}.")
    layers = _layers(model)
    parts = _per_record(model, layers, x, y) if len(y) else {}
    sums: dict[Tensor, Tensor] = {}
    if parts:
        norms = torch.stack([part.left.norm(dim=1) * part.right.norm(dim=1) for part in parts.values()], 1).norm(dim=1)
        finite = norms.isfinite()
        rows = slice(None) if finite.all() else finite  # A factor of 0 would not do: 0 times NaN is NaN.
        factors = (clip / norms[rows, None]).clamp_(max=1)
        sums = {
            weight: arrange((left[rows] * factors).T @ right[rows]) for weight, (left, right, arrange) in parts.items()
        }
    return [sums[w].reshape(w.shape) if w in sums else torch.zeros_like(w) for w in model.parameters()]


def _refusal(problems: list[str]) -> BadInput:
    kinds = " and ".join(kind.__name__ for kind in _KINDS)
    return BadInput(
        f"This model's gradients cannot be clipped record by record: {'; '.join(problems)}. "
        f"Keep all weights in {kinds} layers, use each once, and keep records apart along the first axis."
    )


def _layers(model: nn.Module) -> dict[nn.Module, str]:
    """The layers that have weights to train, and their names."""
    layers, problems = {}, []
    for path, layer in model.named_modules():
        name = f"{type(layer).__name__} {path!r}"
        own = dict(layer.named_parameters(recurse=False))
        if isinstance(layer, _BatchNorm):
            problems.append(f"{name} mixes the records of a batch")
        elif own and (type(layer) not in _KINDS or own.keys() - {"weight", "bias"}):
            problems.append(f"{name} has weights of an unsupported kind")
        elif any(weight.requires_grad for weight in own.values()):
            layers[layer] = name
    if problems:
        raise _refusal(problems)
    return layers


def _uses(loss: Tensor) -> Counter[Tensor]:
    """How often each weight enters the loss, whether through its layer or not."""
    uses: Counter[Tensor] = Counter()
    seen, stack = set(), [loss.grad_fn]
    while stack:
        node = stack.pop()
        if (weight := getattr(node, "variable", None)) is not None:
            uses[weight] += 1
        elif node is not None and node not in seen:
            seen.add(node)
            stack.extend(source for source, _ in node.next_functions)
    return uses


def _per_record(model: nn.Module, layers: dict[nn.Module, str], x: Tensor, y: Tensor) -> dict[Tensor, _PerRecord]:
    inputs: dict[nn.Module, Tensor] = {}
    outputs: dict[nn.Module, Tensor] = {}

    def note(layer: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor], output: Tensor) -> Tensor:
        (given,) = (*args, *kwargs.values())
        if layer in inputs:
            raise _refusal([f"{layers[layer]} is used twice"])
        if len(given) != len(y) or given.dim() < layer.get_parameter("weight").dim():
            raise _refusal([f"{layers[layer]} does not get one row for each record"])
        inputs[layer], outputs[layer] = given.detach(), output
        return output.clone()  # The next layer may work in place.

    with ExitStack() as hooks, torch.enable_grad():
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(note, prepend=True, with_kwargs=True))
        loss = nn.functional.cross_entropy(model(x), y, reduction="sum")
    uses = _uses(loss)
    backs = torch.autograd.grad(loss, list(outputs.values()), allow_unused=True) if outputs and uses else ()
    parts = {}
    for layer, back in zip(outputs, backs, strict=False):
        if back is not None:
            found = _KINDS[type(layer)](layer, inputs[layer], back)
            parts |= {w: found[name] for name, w in layer.named_parameters(recurse=False) if w.requires_grad}
    if reused := [name for name, weight in model.named_parameters() if uses[weight] != (weight in parts)]:
        raise _refusal([f"weight {name!r} is used twice, or outside its layer" for name in reused])
    return parts
