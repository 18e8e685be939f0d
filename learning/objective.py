"""The loss that training lowers."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from .modules import call

_ELEMENTWISE = {
    *(functional.mse_loss, functional.l1_loss, functional.smooth_l1_loss, functional.huber_loss),
    *(functional.binary_cross_entropy, functional.binary_cross_entropy_with_logits),
}


@dataclass(frozen=True)
class Objective:
    loss: Callable[[Tensor, Tensor], Tensor] | None = None
    mixed: bool = False
    """Whether the model runs in bfloat16 where that is safe. The loss is in float32 all the same."""

    def outputs(self, model: nn.Module, given: Sequence[Tensor]) -> Tensor:
        with self.precision(given[0]):
            return call(model, given)

    def precision(self, x: Tensor) -> AbstractContextManager:
        return torch.autocast(x.device.type, torch.bfloat16) if self.mixed else nullcontext()

    def mean(self, outputs: Tensor, y: Tensor) -> Tensor:
        if self.loss is None:
            return default_losses(outputs, y).mean()
        with _AsMeant(outputs.device):
            return self.loss(outputs, y.to(outputs.dtype) if y.is_floating_point() else y).mean()

    def slopes(self, outputs: Tensor, y: Tensor) -> Tensor:
        """The gradient in the outputs of the mean loss, times the number of records."""
        if self.loss is None:
            return default_slopes(outputs, y)
        with torch.enable_grad():
            outputs = outputs.detach().requires_grad_()
            return torch.autograd.grad(len(y) * self.mean(outputs.clone(), y), outputs)[0]  # It may work in place.


def default_losses(outputs: Tensor, y: Tensor) -> Tensor:
    """Each record's squared error for float labels, and otherwise cross-entropy. One logit stands for two classes."""
    rows, labels = outputs.reshape(len(y), -1), y.reshape(len(y), -1)
    if y.is_floating_point():
        return (rows - labels.to(rows.dtype)).square().mean(1)
    if rows.shape[1] == 1:
        return functional.binary_cross_entropy_with_logits(rows, labels.to(rows.dtype), reduction="none")[:, 0]
    return functional.cross_entropy(rows, labels[:, 0], reduction="none")


def default_slopes(outputs: Tensor, y: Tensor) -> Tensor:
    """The gradient of each of `default_losses` in its record's outputs."""
    rows, labels = outputs.reshape(y.shape[0], -1), y.reshape(y.shape[0], -1)
    if y.is_floating_point():
        slopes = (rows - labels.to(rows.dtype)).mul_(2 / rows.shape[1])
    else:
        slopes = (
            rows.sigmoid() - labels if rows.shape[1] == 1 else rows.softmax(1).scatter_(1, labels, -1, reduce="add")
        )
    return slopes.view_as(outputs)


class _AsMeant(TorchFunctionMode):
    """Runs a task's loss on the model's device, and without two of PyTorch's traps.

    Labels of shape [n] would be broadcast against outputs of shape [n, 1]. And a mean with class weights is divided by
    the batch's weights, which would cancel them for a record on its own.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._device.type != "cpu":
            args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to(self._device), (args, kwargs))
        if func in _ELEMENTWISE and args[0].numel() == args[1].numel():
            args = (args[0], args[1].reshape(args[0].shape).to(args[0].dtype), *args[2:])
        weighted = func in (functional.cross_entropy, functional.nll_loss) and kwargs.get("weight") is not None
        if weighted and kwargs["reduction"] == "mean":
            return func(*args, **kwargs | {"reduction": "none", "weight": kwargs["weight"].to(args[0].dtype)}).mean()
        return func(*args, **kwargs)
