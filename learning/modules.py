"""Calling a user's module, wherever it lives and however it is written."""

# pyright: reportPrivateImportUsage=false

import copy
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from .records import Inputs, arguments, moved

warnings.filterwarnings("ignore", "There is a performance drop because")  # vmap's, which a user cannot act on.

_STOCK = vars(nn.Module()).keys() - {"_buffers"}


def best_device() -> torch.device:
    """CUDA if it is there. A plain fork of a process that has used it cannot."""
    return torch.device("cuda" if not torch.cuda._is_in_bad_fork() and torch.cuda.is_available() else "cpu")


def trainable(model: nn.Module) -> list[Tensor]:
    return [weight for weight in model.parameters() if weight.requires_grad]


def is_frozen(model: nn.Module) -> bool:
    return {weight.requires_grad for weight in model.parameters()} == {False}


def wide(values: Tensor) -> Tensor:
    """In float32 at least."""
    return values if values.dtype == torch.float64 else values.float()


def feed(model: nn.Module, x: Inputs) -> tuple[Tensor, ...]:
    """The model's arguments, on its device and with floats of its type."""
    like = next(weight for weight in model.parameters() if weight.is_floating_point())
    parts = (moved(part, like.device) for part in arguments(x))
    return tuple(part.to(like.dtype) if part.is_floating_point() else part for part in parts)


def call(model: nn.Module, given: Sequence[Tensor]) -> Tensor:
    """The outputs, with a row for each record even where `squeeze` takes a batch of one away."""
    with given[0].device if given[0].is_cuda else nullcontext():  # For the tensors that `forward` makes.
        outputs = model(*given)
    if not isinstance(outputs, Tensor):
        raise TypeError(f"forward returns a {type(outputs).__name__}, and must return one tensor")
    return wide(outputs[None] if len(given[0]) == 1 and outputs.shape[:1] != (1,) else outputs)


def pass_size(given: Sequence[Tensor]) -> int:
    """Records in one pass, which bounds the memory of its activations."""
    return max(8, min(500, 2**21 // max(1, sum(part[:1].numel() for part in given))))


def close(found: Tensor, expected: Tensor) -> bool:
    """Whether they differ by rounding alone."""
    if found.shape != expected.shape:
        return False
    found, expected = found.double(), expected.double()
    return torch.allclose(found, expected, 0, 1e-3 * float(expected.nan_to_num(0, 0, 0).abs().max()) + 1e-7)


@contextmanager
def isolated(model: nn.Module, in_place: bool = True) -> Iterator[None]:
    """Undoes what the block does to the model's attributes and buffers; with `in_place`, to their values too."""

    def stand_in(value: Any) -> Any:
        if type(value) is Tensor:
            return value.clone() if in_place else value
        if type(value) is dict:
            return {name: stand_in(item) for name, item in value.items()}
        return copy.copy(value) if isinstance(value, list | set | dict) else value

    saved = [(vars(module), vars(module).copy()) for module in model.modules()]
    try:
        for now, before in saved:
            now.update({name: stand_in(before[name]) for name in before.keys() - _STOCK})
        yield
    finally:
        for now, before in saved:
            now.clear()
            now.update(before)


@contextmanager
def shaken(model: nn.Module) -> Iterator[None]:
    """For trials that leave no trace. The weights are moved at random, since a layer of zeros would hide faults."""
    weights = [weight.detach() for weight in trainable(model)]
    before, generator = [weight.clone() for weight in weights], torch.Generator().manual_seed(0)
    with torch.random.fork_rng([weights[0].device] if weights[0].is_cuda else []), isolated(model):
        try:
            for weight in weights:
                spread = 0.1 * (weight[0].numel() if weight.dim() > 1 else 1) ** -0.5
                weight += spread * torch.randn(weight.shape, generator=generator).to(weight)
            yield
        finally:
            torch._foreach_copy_(weights, before)
