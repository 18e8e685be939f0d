"""A peer's round: what travels, what is cached, the plan's settings, and the check before the start."""

import copy
import math
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional

from fedledger.common.errors import BadInput
from fedledger.learning import features
from fedledger.learning.recipe import Recipe
from fedledger.learning.records import Records, size_of
from fedledger.learning.weights import Network, WrongTensors, parse
from fedledger.node.preflight import check_model
from fedledger.node.trainer import Trainer, cost_of
from fedledger.planfile import make_plan
from fedledger.privacy import clipping
from fedledger.privacy.randomness import Randomness

MODES = ["off", "record"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Custom(nn.Module):
    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in (parts or {"a": nn.Linear(4, 3)}).items():
            self.register_buffer(name, part) if type(part) is torch.Tensor else setattr(self, name, part)

    def forward(self, *given):
        return self.run(self, *given)


class Counted(nn.Linear):
    """A frozen layer that counts its calls."""

    calls = 0

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.requires_grad_(False)

    def forward(self, x):
        Counted.calls += 1
        return super().forward(x)


def plan_of(mode="off", **training):
    counts = {"rounds": 2, "batch": 12, "lr": 0.1} | ({} if "epochs" in training else {"steps": 3})
    return make_plan({"training": counts | training, "privacy": {"mode": mode}})


def data(n=12, *shape):
    return Records(torch.randn(n, *shape or (4,)), torch.arange(n) % 3)


def update(network, records, mode="off", recipe=None, number=1, base=None, **training):
    trainer = Trainer(plan_of(mode, **training), network, recipe or Recipe(), records)
    return trainer.train(number, network.weights() if base is None else base, records, Randomness(1))


def with_batch_norm():
    return nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Linear(5, 3))


@pytest.mark.parametrize(
    ("training", "recipe", "optimiser"),
    [
        ({}, None, lambda w: torch.optim.SGD(w, 0.1)),
        ({"momentum": 0.9}, None, lambda w: torch.optim.SGD(w, 0.1, 0.9)),
        ({"optimiser": "adam"}, None, lambda w: torch.optim.Adam(w, 0.1)),
        ({}, Recipe(optimiser=lambda w: torch.optim.RMSprop(w, 0.02)), lambda w: torch.optim.RMSprop(w, 0.02)),
    ],
)
@pytest.mark.parametrize("extras", [{}, {"schedule": "cosine", "clip": 0.1, "proximal": 2.0}])
def test_a_round_is_the_usual_pytorch_loop(training, recipe, optimiser, extras):
    model, records = nn.Linear(4, 3), data()
    network, first = Network(copy.deepcopy(model)), nn.utils.parameters_to_vector(model.parameters()).detach()
    optimiser = optimiser(model.parameters())
    lr = optimiser.param_groups[0]["lr"]
    for step in (3, 4, 5):  # The second of two rounds.
        optimiser.zero_grad()
        functional.cross_entropy(model(records.x), records.y).backward()
        if extras:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            (nn.utils.parameters_to_vector(model.parameters()) - first).square().sum().backward()
            optimiser.param_groups[0]["lr"] = lr * (1 + math.cos(math.pi * step / 6)) / 2
        optimiser.step()
    expected = nn.utils.parameters_to_vector(model.parameters()).detach() - first
    for _ in range(2):  # No state is left from the first time.
        found = update(network, records, recipe=recipe, number=2, base=first, **training, **extras)
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)


def test_the_clip_norm_scales_a_private_step():
    records, base = Records(100 * torch.randn(12, 4), torch.arange(12) % 3), torch.zeros(15)
    small, usual = (
        update(Network(nn.Linear(4, 3)), records, "record", base=base, steps=1, clip=c) for c in (0.25, None)
    )
    torch.testing.assert_close(4 * small, usual)


@pytest.mark.parametrize("mode", MODES)
def test_seeds_repeat_a_round_exactly(mode):
    network, records = Network(nn.Sequential(nn.Dropout(), nn.Linear(4, 3))), data(40)
    base, updates = network.weights(), []
    for _ in range(2):
        torch.manual_seed(3)
        updates.append(update(network, records, mode, base=base))
    assert torch.equal(*updates) and updates[0].any()


@pytest.mark.parametrize("mode", MODES)
def test_epochs_are_counted_for_each_peer(mode):
    costs = [cost_of(plan_of(mode, epochs=2), data(n)) for n in (5, 12, 120)]
    assert [cost.steps for cost in costs] == [4, 4, 40]
    assert all(3.9 < cost.epsilon <= 4 if mode == "record" else cost.epsilon == math.inf for cost in costs)


def test_too_many_private_steps_are_refused():
    with pytest.raises(BadInput, match="raise batch"):
        cost_of(plan_of("record", epochs=1000, batch=1), data(101))


def test_nothing_public_shows_how_many_rows_a_person_has():
    people = torch.arange(30)
    few, many = (
        replace(data(30), people=people),
        replace(data(130), people=torch.cat([people, torch.zeros(100).long()])),
    )
    plan = plan_of("record", epochs=1)
    assert size_of(few) == size_of(many) == 30
    assert cost_of(plan, few) == cost_of(plan, many) and cost_of(plan, few).mechanism.rate == 12 / 30


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("heard", [0, 5])
def test_muted_records_leave_no_mark(mode, heard):
    network, records = Network(nn.Linear(4, 3)), replace(data(), muted=torch.arange(12) >= heard)
    base, other = network.weights(), replace(records, x=records.x.masked_fill(records.muted[:, None], math.nan))
    found = update(network, records, mode, base=base)
    torch.testing.assert_close(update(network, other, mode, base=base), found)
    assert found.any() == (heard > 0 or mode == "record")


def test_a_loop_of_the_tasks_own_needs_privacy_off():
    network, records = Network(nn.Linear(4, 3)), data()
    recipe = Recipe(fit=lambda model, given, number: model.bias.detach().add_(number * (given is records)))
    torch.testing.assert_close(update(network, records, recipe=recipe, number=2), torch.tensor([0.0] * 12 + [2.0] * 3))
    with pytest.raises(BadInput, match='mode = "off"'):
        update(network, records, "record", recipe)


def test_running_statistics_travel_without_privacy():
    network, records = Network(with_batch_norm()), data(13)
    base = network.weights()
    change = update(network, records, batch=2)  # No batch is left with one record.
    assert network.size == network.trained + 10 and change[network.trained :].all() and network.frozen_file() is None
    plain, weights = with_batch_norm().eval(), network.decode(parse(network.encode(base + change, ""))[1])
    plain.load_state_dict(safetensors.torch.load(safetensors.torch.save(network.state_dict(weights))))
    torch.testing.assert_close(network.outputs(weights, records.x), plain(records.x))
    torch.testing.assert_close(plain[1].running_mean, weights[-10:-5])
    assert network.outputs(base - 5, records.x).all()  # A variance below zero would give NaN, and so zeros.


@pytest.mark.parametrize("mode", MODES)
def test_frozen_statistics_stay_while_scale_and_shift_train(mode):
    network, records = Network(with_batch_norm()), data()
    check_model(plan_of(mode, batch_norm="frozen"), network, Recipe(), records)
    change = update(network, records, mode, batch_norm="frozen")
    assert change[: network.trained].all() and not change[network.trained :].any()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", [torch.float64, torch.float16, torch.bfloat16])
def test_every_type_of_float(mode, kind):
    network, records = Network(nn.Linear(4, 1).to(kind)), Records(torch.randn(12, 4).to(kind), torch.randn(12).double())
    check_model(plan_of(mode), network, Recipe(), records)
    base = network.weights()
    found = (
        update(network, records, mode),
        network.outputs(base, records.x),
        network.pull_back(base, records.x, records.y),
    )
    assert all(part.dtype == torch.float32 and part.all() for part in found)


def backbone():
    return nn.Sequential(Counted(4, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.ReLU()).requires_grad_(False)


TRANSFER = {
    "prefix": lambda: nn.Sequential(Counted(4, 9), nn.ReLU(inplace=True), Counted(9, 6), nn.Dropout(), nn.Linear(6, 3)),
    "child": lambda: Custom(lambda m, x: m.b(m.a(x / 2).relu_()), a=backbone(), b=nn.Linear(6, 3)),
    "with the input": lambda: Custom(lambda m, x: m.b(torch.cat([m.a(x), x], 1)), a=backbone(), b=nn.Linear(10, 3)),
    "with a mask": lambda: Custom(
        lambda m, x: m.b(m.a(x).masked_fill_(x[:, :1] < -0.5, 0)), a=backbone(), b=nn.Linear(6, 3)
    ),
    "with a skip": lambda: Custom(
        lambda m, x: m.c(m.b(h := m.a(x)) + h), a=Counted(4, 6), b=Counted(6, 6), c=nn.Linear(6, 3)
    ),
}


@pytest.mark.parametrize("name", TRANSFER)
def test_only_trainable_weights_travel_and_the_base_has_a_file(name):
    owner, peer, x = Network(TRANSFER[name]()), Network(TRANSFER[name]()), data().x
    weights, file = owner.weights(), owner.frozen_file()
    assert owner.size in (21, 33) and len(file) <= owner.max_frozen_bytes and peer.frozen_file() != file
    assert not torch.allclose(peer.outputs(weights, x), owner.outputs(weights, x))
    peer.load_frozen(file)
    assert torch.equal(peer.outputs(weights, x), owner.outputs(weights, x))
    update(peer, data())
    assert peer.frozen_file() == file
    with pytest.raises(WrongTensors):
        Network(nn.Sequential(Counted(4, 2), nn.Linear(2, 3))).load_frozen(file)


@pytest.mark.parametrize("name", TRANSFER)
@pytest.mark.parametrize("mode", MODES)
def test_frozen_features_are_computed_once_and_change_nothing(name, mode, monkeypatch):
    model, records, slopes = TRANSFER[name](), data(), torch.randn(12, 3)
    base = Network(model).weights()

    def work(network):
        torch.manual_seed(0)
        scored = network.outputs(base, records.x), network.pull_back(base, records.x, slopes)
        return *scored, update(network, records, mode, base=base)

    cached = Network(copy.deepcopy(model))
    work(cached)
    Counted.calls = 0
    found = work(cached)
    assert not Counted.calls
    monkeypatch.setattr(features, "MAX_BYTES", 0)
    torch.testing.assert_close(found, work(Network(model)))
    assert Counted.calls


class Seldom(nn.Module):
    def forward(self, x):
        return x.flip(1) if self.training and torch.rand(()) < 0.01 else x


class Tossed(nn.Module):
    def forward(self, x):
        return x.flip(1) if self.training and random.uniform(0, 1) < 1e-9 else x


def test_a_draw_in_another_thread_leaves_the_cache_on():
    model = nn.Sequential(Counted(4, 6), nn.Linear(6, 3))
    with ThreadPoolExecutor() as pool:
        model.register_forward_pre_hook(lambda *_: pool.submit(random.random).result() and None)
        assert Network(model).staged(data().x)[0] is not model


@pytest.mark.parametrize("before", [nn.Dropout, lambda: nn.Linear(4, 4), Seldom, Tossed])
def test_a_frozen_part_whose_input_changes_is_not_cached(before):
    network, x = Network(nn.Sequential(before(), Counted(4, 6), nn.Linear(6, 3))), data().x
    assert network.staged(x)[0] is network.module


def test_the_cache_drops_the_least_recently_used_and_sees_edits(monkeypatch):
    monkeypatch.setattr(features, "MAX_BYTES", 2 * 12 * 6 * 4)
    network, (a, b, c) = Network(TRANSFER["child"]()), (data().x for _ in range(3))

    def is_hit(x):
        Counted.calls = 0
        network.outputs(network.weights(), x)
        return not Counted.calls

    assert [is_hit(x) for x in (a, b, a, c, a, b)] == [False, False, True, False, True, False]
    assert is_hit(b) and not is_hit(b.add_(1))


def test_one_record_cannot_change_the_cached_features_of_another():
    model = Custom(lambda m, x: m.b(m.a(x / 255 if x.max() > 50 else x)), a=backbone(), b=nn.Linear(6, 3))
    network, x = Network(model), data().x
    odd = torch.cat([x, torch.full((1, 4), 200)])
    usual, beside = (network.staged(given, apart=True)[1][-1] for given in (x, odd))
    assert torch.equal(beside[:-1], usual) and usual.shape == (12, 6)


def test_a_record_that_a_frozen_part_fails_on_counts_as_zero():
    model = nn.Sequential(nn.Embedding(5, 4).requires_grad_(False), nn.Linear(4, 3))
    x, y = torch.arange(12) % 6, torch.arange(12) % 3
    found, muted = (
        update(Network(copy.deepcopy(model), torch.device("cpu")), records, "record")
        for records in (Records(x, y), Records(x % 5, y, muted=x == 5))
    )
    torch.testing.assert_close(found, muted)


def test_a_pass_that_runs_out_of_memory_is_halved(monkeypatch):
    network, records, whole, sizes = Network(nn.Linear(4, 3)), data(), clipping.at_once, []
    base = network.weights()
    expected = update(network, records, "record", base=base)

    def cramped(model, objective, batch):
        if len(batch.y) > 4:
            raise torch.OutOfMemoryError
        sizes.append(len(batch.y))
        return whole(model, objective, batch)

    monkeypatch.setattr(clipping, "at_once", cramped)
    monkeypatch.setattr(clipping, "stack_of", lambda *_, **__: None)
    torch.testing.assert_close(update(network, records, "record", base=base), expected)
    assert sum(sizes) == 3 * 12


def centred(m, x):
    if m.training:
        m.centre.lerp_(x.mean(0), 0.1)
    return m.a(x - m.centre)


@pytest.mark.parametrize(
    ("model", "mode", "problems"),
    [
        (with_batch_norm(), "record", [r"BatchNorm1d '1' learns .* nn.GroupNorm\(1, 5\), or set batch_norm"]),
        (nn.BatchNorm1d(4, track_running_stats=False), "record", ["mixes the records"]),
        (Custom(lambda m, x: m.a(x - x.mean(0))), "record", ["depends on the others"]),
        (Custom(lambda m, x: m.a(x[:, None])[0][:, 0], a=nn.LSTM(4, 3)), "record", ["batch_first=True in 'a'"]),
        (Custom(lambda m, x: m.a(x[:, None].squeeze().softmax(1))), "record", ["fails on a batch of one"]),
        (Custom(centred, a=nn.Linear(4, 3), centre=torch.zeros(4)), "record", ["'centre'. No noise covers"]),
        (Custom(centred, a=nn.Linear(4, 3), centre=torch.zeros(4)), "off", ["'centre'. Start its name with running_"]),
        (Custom(lambda m, x: m.a((x[:, 0] > 0).long()), a=nn.Embedding(2, 3, max_norm=0.1)), "record", ["max_norm"]),
        (nn.Linear(5, 3), "off", [r"fails on the records .* torch.float32 \[5, 4\]"]),
        (nn.LSTM(4, 3), "off", ["returns a tuple"]),
        (nn.Linear(4, 2), "off", ["labels go from 0 to 2"]),
        (Custom(lambda m, x: m.a(x).T), "off", ["one row for each record"]),
        (Custom(lambda m, x: m.a(x).detach()), "off", ["must have a gradient"]),
        (
            Custom(
                lambda m, x: centred(m, m.b(x)).cumsum(0), a=nn.Linear(4, 3), b=nn.BatchNorm1d(4), centre=torch.zeros(4)
            ),
            "record",
            ["BatchNorm1d 'b'", "depends on the others", "'centre'"],
        ),
    ],
)
def test_every_problem_is_named_before_the_start(model, mode, problems):
    network = Network(model)
    before = network.state_dict(network.weights())
    with pytest.raises(BadInput) as refusal:
        check_model(plan_of(mode), network, Recipe(), data())
    assert all(refusal.match(problem) for problem in problems)
    assert str(refusal.value).count("\n- ") == len(problems), refusal.value
    torch.testing.assert_close(network.state_dict(network.weights()), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("recipe", "problem"),
    [
        (Recipe(loss=lambda outputs, y: (outputs - y).square().mean()), "every output against every label"),
        (Recipe(loss=nn.MSELoss), "The loss fails"),
        (Recipe(optimiser=torch.optim.LBFGS), "The optimiser fails"),
        (Recipe(fit=print), 'mode = "off"'),
    ],
)
def test_a_bad_recipe_is_named_before_the_start(recipe, problem):
    records = Records(torch.randn(12, 4), torch.randn(12))
    check_model(plan_of("record"), Network(nn.Linear(4, 1)), Recipe(nn.MSELoss(), torch.optim.Adam), records)
    with pytest.raises(BadInput, match=problem):
        check_model(plan_of("record"), Network(nn.Linear(4, 1)), recipe, records)


def test_one_record_that_the_model_cannot_take_is_found_before_the_start():
    network, records = (
        Network(nn.Embedding(5, 3), torch.device("cpu")),
        Records(torch.ones(99).long(), torch.ones(99).long()),
    )
    records.x[40] = 5
    with pytest.raises(BadInput, match="index out of range"):
        check_model(plan_of("record"), network, Recipe(), records)


@pytest.mark.parametrize(
    ("model", "problem"),
    [
        (nn.LazyLinear(3), "no shape yet"),
        (Counted(4, 3), "no weights to train"),
        (nn.Linear, "Return a torch.nn.Module"),
    ],
)
def test_what_cannot_be_a_network_is_refused(model, problem):
    with pytest.raises(BadInput, match=problem):
        Network(model)
