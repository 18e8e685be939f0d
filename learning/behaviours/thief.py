"""A peer that has got hold of the validation set. It descends on that, with no noise, and uses no data of its own."""

import torch
from torch import Tensor

from ..metrics import columns
from .behaviour import Behaviour, Turn

STEPS, HALVINGS = 8, 12


class StolenValidation(Behaviour):
    steals, trainings = True, 0

    def act(self, turn: Turn) -> Tensor:
        assert turn.stolen is not None
        stolen, network = turn.stolen(), turn.network

        def measure(weights: Tensor) -> tuple[float, Tensor]:
            """The loss, and its slope in the outputs."""
            outputs = network.outputs(weights, stolen.x).requires_grad_()
            loss = _loss(columns(outputs, stolen.y).T, stolen.y)
            return loss.item(), torch.autograd.grad(loss, outputs)[0]

        weights, length = turn.base, 1.0
        loss, slopes = measure(weights)
        for _ in range(STEPS):
            downhill = -torch.nn.functional.normalize(network.pull_back(weights, stolen.x, slopes), dim=0)
            for _ in range(HALVINGS):
                if (tried := measure(weights + length * downhill))[0] < loss:
                    weights, (loss, slopes), length = weights + length * downhill, tried, 1.5 * length
                    break
                length /= 2
        return weights - turn.base


def _loss(outputs: Tensor, y: Tensor) -> Tensor:
    if y.is_floating_point():
        return (outputs - y.reshape(outputs.shape)).square().mean()
    return torch.nn.functional.cross_entropy(outputs, y)
