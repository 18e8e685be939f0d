"""One peer's round of SGD."""

from collections.abc import Iterator, Sequence
from itertools import islice

import torch
from torch import Tensor, nn

from .records import Records, arguments
from .weights import Network


def plain_gradients(model: nn.Module, records: Records, batch: int) -> Iterator[Sequence[Tensor]]:
    """Gradients without privacy, from endless shuffled epochs."""
    weights = list(model.parameters())
    while True:
        for rows in torch.randperm(len(records.y)).split(batch):
            loss = nn.functional.cross_entropy(model(*arguments(records.take(rows).x)), records.y[rows])
            yield torch.autograd.grad(loss, weights)


def descend(network: Network, base: Tensor, gradients: Iterator[Sequence[Tensor]], steps: int, lr: float) -> Tensor:
    """The update: how far `steps` gradients of the network's module move it from `base`."""
    network.load(base)
    network.module.train()
    weights = [weight.detach() for weight in network.module.parameters()]
    for gradient in islice(gradients, steps):
        for weight, part in zip(weights, gradient, strict=True):
            weight.sub_(part, alpha=lr)
    return network.weights() - base
