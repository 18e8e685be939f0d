"""Rounds of a small linear model on generated data, without a chain."""

from dataclasses import replace

import torch
from torch import nn

from fedledger.learning.agreement import Agreement
from fedledger.learning.inputs import RoundInputs
from fedledger.learning.records import Records
from fedledger.learning.settlement import settle
from fedledger.learning.state import Memory, Model, State, Update
from fedledger.learning.validation import Validation
from fedledger.learning.weights import Network
from fedledger.planfile import make_plan


class Toy:
    def __init__(self, *overrides, regression=False, features=10, path=None):
        torch.manual_seed(0)
        self.plan = make_plan({"local": {"peers": 12}}, path, overrides)
        self.truth = torch.randn(features, 1 if regression else 3)
        self.network = Network(nn.Linear(*self.truth.shape))
        first = Model(torch.zeros(self.network.size), Validation(self.network, self.draw(300)))
        self.state, self.number = State(Memory(), {0: first}), 1

    def draw(self, count):
        x = torch.randn(count, len(self.truth))
        outputs = x @ self.truth + torch.randn(count, self.truth.shape[1])
        return Records(x, outputs[:, 0] if outputs.shape[1] == 1 else outputs.argmax(1))

    def train(self):
        records, module = self.draw(60), self.network.module
        self.network.load(self.state.base.weights)
        outputs, y = module(records.x), records.y
        loss = (outputs[:, 0] - y).square().mean() if y.is_floating_point() else nn.functional.cross_entropy(outputs, y)
        return -0.2 * torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(module.parameters()))])

    def updates(self, honest=5, **others):
        changes = {f"honest-{i}": self.train() for i in range(honest)} | others
        return [Update(peer, 60, change) for peer, change in changes.items()]

    def inputs(self, updates, agree=None):
        """Enough for whatever needs neither clipping nor the test against the labels."""
        sizes, unknown = [float(update.records) for update in updates], [None] * len(updates)
        agree = agree or Agreement(1e-3)
        return RoundInputs(self.plan, self.number, self.state, agree, updates, updates, sizes, unknown, unknown)

    def advance(self, updates):
        """Settle a round, and see that a follower whose numbers differ in the last bits gets the same bits."""
        leader = Agreement(1e-3)
        outcome = settle(self.plan, self.number, self.state, updates, leader)
        followed = settle(self.plan, self.number, self._elsewhere(), updates, follower := Nudged(1e-3, leader.numbers))
        assert torch.equal(bits(outcome.model.weights), bits(followed.model.weights))
        assert repr(replace(outcome, model=None)) == repr(replace(followed, model=None))
        assert follower.numbers == leader.numbers
        self.state = State(outcome.memory, {**self.state.models, self.number: outcome.model})
        self.number += 1
        return outcome

    def _elsewhere(self):
        old = self.state.base.validation
        order = torch.randperm(len(old.y))
        validation = Validation(self.network, Records(old.x[order] * (1 + 2e-7), old.y[order]))
        models = {number: Model(model.weights, validation) for number, model in self.state.models.items()}
        return replace(self.state, models=models)


class Nudged(Agreement):
    """Its own numbers are all a little off, up and down in turn, so that none of its ties is the leader's."""

    def __call__(self, what, values, slack=0.0):
        nudged = (value * (1 + 1e-6 * (-1) ** len(self.numbers)) for value in values)
        return super().__call__(what, nudged, slack)


def bits(tensor):
    return tensor.view(torch.int32)


def numbered(changes, records=60):
    return [Update(f"peer-{i:04}", records, change) for i, change in enumerate(changes)]
