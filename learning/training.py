"""One peer's round of gradient descent."""

# pyright: reportPrivateImportUsage=false

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..plan.training import Training
from .modules import feed, isolated, trainable
from .objective import Objective
from .recipe import Recipe
from .records import Records, moved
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


def descent_for(training: Training, recipe: Recipe, number: int) -> Descent:
    def planned(weights: list[Tensor]) -> Optimizer:
        if training.optimiser == "sgd":
            return torch.optim.SGD(weights, training.lr, training.momentum or 0.0)
        return torch.optim.Adam(weights, training.lr, (0.9 if training.momentum is None else training.momentum, 0.999))

    def pace(done: float) -> float:
        angle = math.pi * min(1, (number - 1 + done) / training.rounds)
        return (1 + math.cos(angle)) / 2 if training.schedule == "cosine" else 1.0

    optimiser = recipe.optimiser or (planned if training.optimiser != "sgd" or training.momentum else None)
    return Descent(optimiser, pace, training.proximal, training.batch_norm == "train")


def plain_gradients(
    model: nn.Module, records: Records, batch: int, clip: float | None = None, objective: Objective | None = None
) -> Iterator[Sequence[Tensor]]:
    """Gradients without privacy, from endless shuffled epochs."""
    weights, objective, heard = trainable(model), objective or Objective(), records.heard()
    while len(heard):
        for rows in heard[torch.randperm(len(heard))].tensor_split(batches_in(len(heard), batch)):
            some = records.take(rows)
            loss = objective.mean(objective.outputs(model, feed(model, some.x)), moved(some.y, weights[0].device))
            gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
            if clip is not None:
                norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
                gradients = torch._foreach_mul(gradients, (clip / norm).clamp(max=1))
            yield gradients


def batches_in(records: int, batch: int) -> int:
    """In an epoch. They are evenly sized, and none is left with one record, which batch normalisation cannot take."""
    return max(1, min(math.ceil(records / batch), records // min(batch, 2)))


def descend(
    network: Network,
    base: Tensor,
    gradients: Iterator[Sequence[Tensor]],
    steps: int,
    lr: float,
    descent: Descent | None = None,
) -> Tensor:
    """The update: how far `steps` gradients of the network's module move it from `base`."""
    descent = descent or Descent()
    network.load(base)
    network.set_mode(True, descent.statistics)
    weights = trainable(network.module)
    values = [weight.detach() for weight in weights]
    first = [value.clone() for value in values] if descent.proximal else []
    optimiser = descent.optimiser and descent.optimiser(weights)
    groups = [(group, group["lr"]) for group in optimiser.param_groups] if optimiser else []
    with isolated(network.module):
        for step, gradient in zip(range(steps), gradients, strict=False):
            gradient, pace = list(gradient), descent.pace(step / steps)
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
            network.module.zero_grad()
        return network.weights().sub_(base)
