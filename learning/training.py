"""One peer's round of gradient descent."""

# pyright: reportPrivateImportUsage=false

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..plan.training import Training
from .modules import feed, isolated, trainable
from .objective import Objective
from .recipe import Recipe
from .records import Records, arguments, each, moved
from .stack import Stack, stack_of
from .weights import Network


@dataclass(frozen=True)
class Descent:
    """How a round's gradients become steps. The optimiser is new in each round, so a restart loses nothing."""

    optimiser: Callable[[list[Tensor]], Optimizer] | None = None
    """None is plain SGD, which spares every process a second of imports."""
    pace: Callable[[float], float] = lambda done: 1.0
    """What the learning rate is multiplied by, once this share of the round is done."""
    proximal: float = 0.0
    """FedProx's pull towards the round's first weights (Li et al., 2020)."""
    statistics: bool = True
    """Whether running statistics are updated."""
    clip: float | None = None
    """The norm that each step's gradient is cut to."""


def descent_for(training: Training, recipe: Recipe, number: int) -> Descent:
    def planned(weights: list[Tensor]) -> Optimizer:
        if training.optimiser == "sgd":
            return torch.optim.SGD(weights, training.lr, training.momentum or 0.0)
        return torch.optim.Adam(weights, training.lr, (0.9 if training.momentum is None else training.momentum, 0.999))

    def pace(done: float) -> float:
        angle = math.pi * min(1, (number - 1 + done) / training.rounds)
        return (1 + math.cos(angle)) / 2 if training.schedule == "cosine" else 1.0

    optimiser = recipe.optimiser or (planned if training.optimiser != "sgd" or training.momentum else None)
    return Descent(optimiser, pace, training.proximal, training.batch_norm == "train", training.clip)


Gradient = Sequence[Tensor] | Callable[[list[Tensor], float], None]
"""A tensor for each trainable weight, or a function that adds a multiple of them to others, in fewer passes."""


def plain_gradients(
    model: nn.Module, records: Records, batch: int, objective: Objective | None = None
) -> Iterator[Gradient]:
    """Gradients without privacy, from endless shuffled epochs."""
    weights, objective, heard = trainable(model), objective or Objective(), records.heard()
    like = feed(model, each(records.x, lambda part: part[:0]))
    stack = stack_of(model, like) if like[0].is_cpu and not objective.mixed else None
    size = stack.training_size if stack else 0

    def by_autograd(rows: Tensor) -> Sequence[Tensor]:
        some = records.take(rows)
        loss = objective.mean(objective.outputs(model, feed(model, some.x)), moved(some.y, weights[0].device))
        return torch.autograd.grad(loss, weights, materialize_grads=True)

    def add_to(stack: Stack, rows: Tensor, totals: list[Tensor], factor: float) -> None:
        slopes = partial(objective.slopes, y=records.y.index_select(0, rows))
        by_weight = dict(zip(weights, totals, strict=True))
        stack.add_gradients(arguments(records.x)[0], rows, slopes, by_weight, factor / rows.shape[0])

    while len(heard):
        for rows in heard[torch.randperm(len(heard))].tensor_split(batches_in(len(heard), batch)):
            if stack and rows.shape[0] <= size:
                yield partial(add_to, stack, rows)
            elif stack and not objective.loss:  # A task's own loss must see its whole batch.
                totals = [torch.zeros_like(weight) for weight in weights]
                for some in rows.tensor_split(math.ceil(len(rows) / size)):
                    add_to(stack, some, totals, len(some) / len(rows))
                yield totals
            else:
                yield by_autograd(rows)


def batches_in(records: int, batch: int) -> int:
    """In an epoch. They are evenly sized, and none is left with one record, which batch normalisation cannot take."""
    return max(1, min(math.ceil(records / batch), records // min(batch, 2)))


def descend(
    network: Network,
    base: Tensor,
    gradients: Iterator[Gradient],
    steps: int,
    lr: float,
    descent: Descent | None = None,
) -> Tensor:
    """The update: how far `steps` gradients of the network's module move it from `base`."""
    descent = descent or Descent()
    network.load(base)
    network.set_mode(True, descent.statistics)
    weights = trainable(network.module)
    optimiser = descent.optimiser and descent.optimiser(weights)
    values = [weight.detach() for weight in weights]
    first = [value.clone() for value in values] if descent.proximal else []
    groups = [(group, group["lr"]) for group in optimiser.param_groups] if optimiser else []
    with isolated(network.module):
        for step, gradient in zip(range(steps), gradients, strict=False):
            pace = descent.pace(step / steps)
            if callable(add_to := gradient):
                if not (optimiser or first or descent.clip):
                    add_to(values, -lr * pace)
                    continue
                add_to(gradient := [torch.zeros_like(value) for value in values], 1.0)
            gradient = list(cast(Sequence[Tensor], gradient))
            if descent.clip:
                norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradient)))
                gradient = torch._foreach_mul(gradient, (descent.clip / norm).clamp(max=1))
            if first:
                gradient = torch._foreach_add(gradient, torch._foreach_sub(values, first), alpha=descent.proximal)
            if not optimiser:
                torch._foreach_sub_(values, gradient, alpha=lr * pace)
                continue
            for group, own in groups:
                group["lr"] = own * pace
            for weight, part in zip(weights, gradient, strict=True):
                weight.grad = part
            optimiser.step()
            for weight, value in zip(weights, values, strict=True):
                if weight.data_ptr() != value.data_ptr():  # It assigned to `data`, and a stack reads the old memory.
                    weight.data = value.copy_(weight.detach())
            network.module.zero_grad()
        return network.weights().sub_(base)
