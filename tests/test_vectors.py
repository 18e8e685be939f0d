"""Scoring gives the same whether vectors are held whole or read in slices from disk, and with or without mixing."""

import os
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fedledger.learning import vectors
from fedledger.learning.agreement import Agreement
from fedledger.learning.records import Records
from fedledger.learning.settlement import settle
from fedledger.learning.span import Span
from fedledger.learning.state import Memory, Model, State, Update
from fedledger.learning.trials import trials
from fedledger.learning.validation import Mix, Validation
from fedledger.learning.vectors import Shelf
from fedledger.learning.weights import Network
from fedledger.planfile import make_plan
from support.toy import bits

LONG = 2 * vectors.SLICE + 17


@pytest.fixture
def no_room(monkeypatch):
    monkeypatch.setattr(vectors, "HELD_BYTES", 0)


def test_a_shelved_vector_gives_the_slices_that_a_tensor_does(no_room):
    whole = torch.randn(100)
    shelf = Shelf(100)
    kept = [shelf.keep(values) for values in (-whole, whole, 2 * whole)][1]
    ends = st.none() | st.integers(-120, 120)

    @given(ends, ends)
    def check(start, stop):
        assert torch.equal(kept[start:stop], whole[start:stop])

    check()


def test_a_shelf_holds_a_few_in_memory_and_reuses_its_file(tmp_path, monkeypatch):
    monkeypatch.setattr(vectors, "HELD_BYTES", 800)
    shelf, first = Shelf(100, tmp_path), None
    for number in range(20):
        kept = [shelf.keep(torch.full((100,), float(number + i))) for i in range(5)]
        assert [float(vector[:1]) for vector in kept] == list(range(number, number + 5))
        assert sum(isinstance(vector, torch.Tensor) for vector in kept) == 2
        first = first or kept[-1]
        del kept
    assert first[:].tolist() == [4] * 100
    assert os.fstat(shelf._file).st_size == 4 * 400 and not list(tmp_path.iterdir())


def test_the_span_is_removed_across_slices_as_least_squares_would():
    torch.manual_seed(0)
    models, other = list(torch.randn(4, LONG + 5).cumsum(0)), torch.randn(LONG + 5)
    basis = torch.stack([models[0], *torch.stack(models).diff(dim=0), other])[:, :LONG].double()
    rows = torch.randn(20, LONG + 5) + torch.randn(20, 1) * models[2] + other
    span, before = Span(models, [other], LONG), rows.clone()
    span.remove(rows, span.parts(list(rows)))
    fitted = torch.linalg.lstsq(basis.T, before[:, :LONG].double().T).solution.T @ basis
    assert torch.allclose(rows[:, :LONG].double(), before[:, :LONG] - fitted, atol=0.005)
    assert torch.equal(rows[:, LONG:], before[:, LONG:])


class Plain(nn.Module):
    def __init__(self, hidden=8):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(200, hidden), nn.BatchNorm1d(hidden), nn.Linear(hidden, 3)

    def forward(self, x):
        return self.last(self.norm(self.first(x.flatten(1)).relu_()))


class Stacked(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(200, 8), nn.Linear(8, 3)

    def forward(self, x):
        return self.last(torch.relu(self.first(x.flatten(1))))


class FixedBias(Stacked):
    def __init__(self):
        super().__init__()
        self.first.bias.requires_grad_(False).detach().fill_(10)


class Constrained(Stacked):
    def forward(self, x):
        self.first.weight.data.renorm_(2, 0, 0.5)
        return super().forward(x)


def start(kind, rounds):
    torch.manual_seed(0)
    network, x = Network(kind()), torch.randn(600, 10, 20)
    validation = Validation(network, Records(x, x[:, 0, :3].argmax(1)))
    steps = 0.01 * torch.randn(rounds, network.size)
    models = {n: Model(weights, validation) for n, weights in enumerate(network.weights() + steps.cumsum(0))}
    changes = [*(0.01 * torch.randn(4, network.size) + steps[1] - 2 * steps[2]), steps[1]]
    state = State(Memory(anchors=list(models)), models, (0.01 * torch.randn(network.size), torch.rand(network.size)))
    return state, [Update(f"peer-{i}", 50 + i, change) for i, change in enumerate(changes)]


@pytest.mark.parametrize(("kind", "mixes"), [(Stacked, 4), (FixedBias, 0), (Plain, 0), (Constrained, 0)])
def test_mixed_products_give_the_outputs_of_a_whole_pass(monkeypatch, kind, mixes):
    (state, updates), fits, answers = start(kind, 4), Mix.fits, []
    monkeypatch.setattr(Mix, "fits", lambda *given: answers.append(fits(*given)) or answers[-1])
    residual = torch.randn_like(state.base.logits)
    mixed = list(trials(state, updates, residual))
    assert sum(answers) == mixes  # Never the replayed step, which leaves only rounding errors.

    monkeypatch.setattr(Mix, "fits", lambda *_: False)
    for one, other in zip(mixed, trials(state, updates, residual), strict=True):
        assert torch.allclose(one.new, other.new, atol=1e-5)


@pytest.mark.parametrize("rule", ["trust", "mean", "median", "krum", "cosine", "quality"])
def test_a_round_from_disk_has_the_bits_of_one_from_memory(no_room, rule):
    plan = make_plan({"aggregation": {"rule": rule, "optimiser": "adam", "scorer": "leave-one-out"}})
    state, updates = start(lambda: Plain(700), 3)
    held = settle(plan, 3, state, updates, leader := Agreement(1e-3))

    keep = Shelf(len(state.base.vector)).keep
    models = {number: Model(keep(model.vector), model.validation) for number, model in state.models.items()}
    state = State(state.memory, models, tuple(map(keep, state.moments)))
    updates = [replace(update, vector=keep(update.vector)) for update in updates]
    shelved = settle(plan, 3, state, updates, Agreement(1e-5, leader.numbers))
    assert len(held.model.vector) > vectors.SLICE and shelved.shares == held.shares
    assert torch.equal(bits(shelved.model.weights), bits(held.model.weights))


@pytest.mark.parametrize("kind", [Stacked, FixedBias, Plain])
def test_the_gradient_over_the_validation_set_is_that_of_autograd(kind):
    state, _ = start(kind, 3)
    validation, slopes = state.base.validation, torch.randn_like(state.base.logits)
    found, module = validation.pull_back(state.base.weights, slopes), validation.network.module
    leaves = [weight for weight in module.parameters() if weight.requires_grad]
    expected = torch.cat([g.flatten() for g in torch.autograd.grad((module(validation.x) * slopes.T).sum(), leaves)])
    assert torch.allclose(found[: len(expected)], expected, atol=1e-3)
