"""Each record's gradient. A user's model and loss see every record alone, as a batch of one, so none can mix them.

`at_once` does that for many records in one forward and one backward pass, with `vmap`. `in_turn` is for the models
that `vmap` cannot run, such as those that branch on a record's values.
"""

# pyright: reportPrivateImportUsage=false

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._C._functorch import _add_batch_dim, _remove_batch_dim, maybe_get_level
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from ..learning.modules import isolated, trainable, wide
from ..learning.objective import Objective, default_losses
from ..learning.parts import Dense, Outer, Part, Rows
from . import convolution
from .recurrent import UNROLLED

log = logging.getLogger(__name__)


class Batch(NamedTuple):
    given: Sequence[Tensor]
    y: Tensor
    shares: Tensor
    """What each record's loss is multiplied by."""


class Gradients(NamedTuple):
    parts: dict[Tensor, list[Part]]
    """For each weight that was used."""
    activations: int
    """How many numbers the passes kept for each record."""


def at_once(model: nn.Module, objective: Objective, batch: Batch) -> Gradients:
    weights = trainable(model)
    tape = _Tape(weights, len(batch.y))

    def alone(y: Tensor, *given: Tensor) -> Tensor:
        tape.level = maybe_get_level(y)
        with tape:
            outputs = objective.outputs(model, given)
            return outputs if objective.loss is None else objective.mean(outputs, y)

    with torch.enable_grad(), isolated(_with_loss(model, objective), in_place=False), sdpa_kernel(SDPBackend.MATH):
        found = torch.func.vmap(alone, randomness="different")(*(part[:, None] for part in (batch.y, *batch.given)))
        total = (default_losses(found, batch.y) if objective.loss is None else found) @ batch.shares.to(found.dtype)
    return Gradients(tape.parts(total), 2 * tape.floats)


def in_turn(model: nn.Module, objective: Objective, batch: Batch) -> Gradients:
    """A record on which the model fails counts as zero. An error would show that it was sampled."""
    weights, whole = trainable(model), _with_loss(model, objective)
    values = [weight.detach() for weight in weights]
    before, found = [value.clone() for value in values], [v.new_zeros(len(batch.y), *v.shape) for v in values]
    for row, (y, share, *given) in enumerate(zip(batch.y[:, None], batch.shares, *batch.given, strict=True)):
        try:
            if share:
                with torch.enable_grad(), isolated(whole):
                    loss = share * objective.mean(objective.outputs(model, [part[None] for part in given]), y)
                    gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
                torch._foreach_copy_([each[row] for each in found], gradients)
        except Exception as error:
            log.warning("a record counts as zero, since the model fails on it: %s", error)
        torch._foreach_copy_(values, before)
    return Gradients({w: [Dense(each.view(len(each), -1))] for w, each in zip(weights, found, strict=True)}, 0)


def _with_loss(model: nn.Module, objective: Objective) -> nn.Module:
    """All that could remember a record."""
    return nn.ModuleList([model, objective.loss]) if isinstance(objective.loss, nn.Module) else model


class _Tape(TorchFunctionMode):
    """Notes every use of a trainable weight under `vmap`.

    A linear layer, a convolution or an embedding runs on all records with the one weight, and its input and the
    gradient at its output give each record's gradient. Any other function gets a view of the weight for each record.
    """

    def __init__(self, weights: Sequence[Tensor], records: int) -> None:
        super().__init__()
        self.level, self.floats, self._records = 0, 0, records
        self._weights = weights
        self._twins = {id(weight): weight.detach().requires_grad_() for weight in weights}
        self._views: dict[Tensor, Tensor] = {}
        self._linears: dict[tuple[int, int], tuple[Tensor, Any, list[Tensor], list[GradientEdge]]] = {}
        self._others: list[tuple[GradientEdge, Callable[[Tensor], list[tuple[Any, Part]]]]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.linear:
            return self._linear(*args, **kwargs)
        if func in (torch.conv1d, torch.conv2d, torch.conv3d):
            return self._convolve(func, *args, **kwargs)
        if func is functional.embedding:
            return self._embed(*args, **kwargs)
        if func in UNROLLED:
            return UNROLLED[func](self._linear, *args, **kwargs)
        if func is functional.batch_norm:  # Under `vmap` it cannot take bfloat16 beside float32 statistics.
            args = (wide(args[0]), *args[1:])
        return self._any(func, *args, **kwargs)

    def parts(self, loss: Tensor) -> dict[Tensor, list[Part]]:
        edges = [edge for *_, edges in self._linears.values() for edge in edges] + [edge for edge, _ in self._others]
        sources: Any = [*edges, *self._views.values(), *self._weights]
        backs = iter(torch.autograd.grad(loss, sources, allow_unused=True))
        found: list[tuple[Any, Part]] = []
        for weight, bias, inputs, _ in self._linears.values():
            if used := [(x, back) for x in inputs if (back := next(backs)) is not None]:
                x, back = (self._joined(side) for side in zip(*used, strict=True))
                found += [(weight, Outer(back, x.to(back.dtype))), (bias, Dense(back.sum(1)))]
        for _, work_out in self._others:
            found += [] if (back := next(backs)) is None else work_out(back)
        for weight in self._views:
            found += [] if (back := next(backs)) is None else [(weight, Dense(back.reshape(self._records, -1)))]
        if any(back is not None for back in backs):
            raise NotImplementedError("a weight is used in compiled code")
        parts = defaultdict(list)
        for weight, part in found:
            if id(weight) in self._twins:
                parts[weight].append(part)
        return parts

    def _any(self, func: Callable, /, *args: Any, **kwargs: Any) -> Any:
        result = func(*map(self._own, args), **{name: self._own(value) for name, value in kwargs.items()})
        if func is functional.multi_head_attention_forward:  # Its projections and its scores.
            self.floats += 6 * args[0].numel() + 3 * args[4] * args[0][..., 0].numel() * len(args[1])
        self.floats += result.numel() if isinstance(result, Tensor) else 0
        return result

    def _own(self, value: Any) -> Any:
        """For a trainable weight, the record's own view of it."""
        if type(value) in (list, tuple):
            return type(value)(map(self._own, value))
        if id(value) not in self._twins:
            return value
        if value not in self._views:
            with torch.enable_grad():
                self._views[value] = self._twins[id(value)].expand(self._records, *value.shape)
        return _add_batch_dim(self._views[value], 0, self.level)

    def _is_plain(self, weight: Tensor, bias: Tensor | None = None) -> bool:
        return id(weight) in self._twins and isinstance(bias, nn.Parameter | None) and torch.is_grad_enabled()

    def _all(self, x: Tensor) -> Tensor:
        """Every record's `x`, along a new first axis."""
        return _remove_batch_dim(self._own(x), self.level, self._records, 0)

    def _each(self, outputs: Tensor, *shape: int) -> Tensor:
        self.floats += 2 * outputs.numel() // self._records
        return _add_batch_dim(outputs.view(self._records, *shape), 0, self.level)

    def _joined(self, uses: Sequence[Tensor]) -> Tensor:
        uses = [use.detach().unflatten(0, (self._records, -1)) for use in uses]
        return torch.cat(uses, 1) if len(uses) > 1 else uses[0]

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not self._is_plain(weight, bias) or weight.dim() != 2:
            return self._any(functional.linear, input, weight, bias)
        x = self._all(input).reshape(-1, input.shape[-1])
        outputs = functional.linear(x, self._twins[id(weight)], self._twins.get(id(bias), bias))
        *_, inputs, edges = self._linears.setdefault((id(weight), id(bias)), (weight, bias, [], []))
        inputs.append(x)
        edges.append(get_gradient_edge(outputs))
        return self._each(outputs, *input.shape[:-1], len(weight))

    def _convolve(
        self,
        func: Callable,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        options = stride, padding, dilation, groups
        if not self._is_plain(weight, bias) or input.dim() != weight.dim():
            return self._any(func, input, weight, bias, *options)
        x, count = self._all(input).flatten(0, 1), len(input)
        outputs = func(x, self._twins[id(weight)], self._twins.get(id(bias), bias), *options)

        def work_out(back: Tensor) -> list[tuple[Any, Part]]:
            own = convolution.gradients(x.detach().to(back.dtype), back, weight.shape, *options)
            found = [(weight, own), (bias, Dense(back.flatten(2).sum(2)))]
            return [(used, part.merged(count) if count > 1 else part) for used, part in found]

        self._others.append((get_gradient_edge(outputs), work_out))
        return self._each(outputs, count, *outputs.shape[1:])

    def _embed(self, input: Tensor, weight: Tensor, padding_idx: int | None = None, **options: Any) -> Tensor:
        embed = partial(functional.embedding, padding_idx=padding_idx, **options)
        if options["max_norm"] or options["scale_grad_by_freq"]:
            raise NotImplementedError("an embedding depends on the whole batch")
        if not self._is_plain(weight):
            if padding_idx is not None and maybe_get_level(weight) == self.level:
                raise NotImplementedError("vmap would apply the padding index to the first record alone")
            return self._any(embed, input, weight)
        index = self._all(input).reshape(self._records, -1).long()
        outputs = embed(index, self._twins[id(weight)])

        def work_out(back: Tensor) -> list[tuple[Any, Part]]:
            if padding_idx is not None:
                back = back.masked_fill(index[..., None] == padding_idx % len(weight), 0)
            return [(weight, Rows(index, back, len(weight)))]

        self._others.append((get_gradient_edge(outputs), work_out))
        return self._each(outputs, *input.shape, weight.shape[1])
