"""Scoring does not depend on the labels' unit, and followers agree where rounding errors are most of a number."""

import pytest
import torch
from torch import nn

from fedledger.learning.agreement import Agreement
from fedledger.learning.records import Records
from fedledger.learning.settlement import settle
from fedledger.learning.state import Memory, Model, State, Update
from fedledger.learning.validation import Validation
from fedledger.learning.weights import Network
from fedledger.planfile import make_plan


class Scaled(nn.Module):
    def __init__(self, inner, unit, offset):
        super().__init__()
        self.inner, self.unit, self.offset = inner, unit, offset

    def forward(self, x):
        return self.inner(x) * self.unit + self.offset


def earned(unit=1.0, offset=0.0, features=10, hidden=False, classes=False):
    """The honest peers' score. A follower with other last bits checks each round, and the sixth hardly moves."""
    torch.manual_seed(1)
    plan, truth = make_plan({"local": {"peers": 8}}, None, []), torch.randn(features, 3 if classes else 1)

    def draw(count):
        x = torch.randn(count, features)
        z = x @ truth / features**0.5 + torch.randn(count, truth.shape[1]) / 2
        return x, z.argmax(1) if classes else z

    layers = [nn.Linear(features, 16), nn.ReLU()] if hidden else []
    inner = nn.Sequential(*layers, nn.Linear(16 if hidden else features, truth.shape[1]))
    network, (x, y) = Network(Scaled(inner, unit, offset)), draw(300)
    y = y if classes else y[:, 0] * unit + offset
    here, there = (Validation(network, Records(x * (1 + error * torch.randn_like(x)), y)) for error in (0, 2e-7))
    state, last, total = State(Memory(), {0: Model(network.weights(), here)}), torch.zeros(network.size), 0.0

    def train(rate):
        network.load(state.base.weights)
        x, y = draw(60)
        loss = (nn.functional.cross_entropy if classes else nn.functional.mse_loss)(inner(x), y)
        return -rate * torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(inner.parameters()))])

    for number in range(1, 9):
        changes = {f"honest-{i}": train(2e-6 if number == 6 else 0.2) for i in range(5)}
        changes |= {"replay": last, "tiny": 1e-6 * torch.randn(network.size), "noise": torch.randn(network.size)}
        updates, leader = [Update(peer, 60, change) for peer, change in changes.items()], Agreement(1e-3)
        outcome = settle(plan, number, state, updates, leader)
        elsewhere = State(state.memory, {n: Model(model.weights, there) for n, model in state.models.items()})
        assert settle(plan, number, elsewhere, updates, Agreement(1e-3, leader.numbers)).shares == outcome.shares
        total += sum(share.score for peer, share in outcome.shares.items() if peer.startswith("honest"))
        last = outcome.model.weights - state.base.weights
        state = State(outcome.memory, {**state.models, number: outcome.model})
    return total


@pytest.mark.parametrize("hidden", [False, True])
def test_regression_pays_the_same_in_any_unit(hidden):
    usual = earned(hidden=hidden)
    assert usual > 0.1
    for unit, offset in (1e-4, 0), (1e5, 3e5), (10, 500):
        assert earned(unit, offset, hidden=hidden) == pytest.approx(usual, rel=0.05)


@pytest.mark.parametrize(
    "case",
    [
        {"offset": 1e5},
        {"unit": 1e3, "offset": 1e4, "features": 1},
        {"unit": 1e3, "offset": 1e4, "features": 2},
        {"unit": 1e4, "classes": True},
    ],
)
def test_a_follower_agrees_on_coarse_outputs_and_on_a_model_with_nothing_left_to_learn(case):
    assert earned(**case) >= 0
