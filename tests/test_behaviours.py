import runpy
import sys
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from types import ModuleType

import pytest
import torch
from torch import nn

from fedledger.common.errors import BadInput
from fedledger.learning.behaviours import BEHAVIOURS, Behaviour, Offer, backdoor
from fedledger.learning.player import Published, players
from fedledger.learning.policies import Decision
from fedledger.learning.recipe import Recipe
from fedledger.learning.records import Records
from fedledger.learning.weights import Network
from fedledger.node.trainer import Trainer
from fedledger.plan import local
from fedledger.planfile import make_plan
from fedledger.privacy.randomness import Randomness


class Joined(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.layer = nn.Linear(8, outputs)
        nn.init.zeros_(self.layer.weight)
        nn.init.zeros_(self.layer.bias)

    def forward(self, *parts):
        return self.layer(torch.cat(parts, 1))


class Toy:
    """Three classes from one input, or a number from two."""

    def __init__(self, numbers=False):
        x = torch.randn(3000, 8, generator=torch.Generator().manual_seed(0))
        self.numbers = numbers
        self.all = Records((x[:, :5], x[:, 5:]), 5 + x[:, 3] - x[:, 6]) if numbers else Records(x, x[:, 2:5].argmax(1))

    def sites(self):
        return ()

    def labels(self):
        return self.all.y[:2500].numpy()

    def train(self, rows):
        return self.all.take(torch.from_numpy(rows))

    def validation(self):
        return self.all.take(torch.arange(2500, 3000))


class Loop:
    """Plain averaging, with no chain."""

    def __init__(self, behaviours, numbers=False, seed=0, rounds=4, **keys):
        training = {"rounds": rounds, "steps": 4, "batch": 64, "lr": 0.1 if numbers else 0.2}
        tables = {"local": {"peers": 2, "records": 200, "behaviours": behaviours, **keys}, "training": training}
        self.plan, self.task = make_plan(tables | {"privacy": {"mode": "off"}}), Toy(numbers)
        self.network = Network(Joined(1 if numbers else 3))
        self.players, self.models = players(self.plan, self.task, self.network, seed), [self.network.weights()]
        self.published, self.trained = {player: [] for player in self.players}, []

    def train(self, records, key):
        trainer = Trainer(self.plan, self.network, Recipe(), records)
        self.trained.append(trainer.train(len(self.models), self.models[-1], records, Randomness(key)))
        return self.trained[-1]

    def play(self, player):
        return player.play(len(self.models), self.models.__getitem__, partial(self.published.get, player), self.train)

    def round(self, pay=0.0, evidence=0.0):
        sent = [self.play(player) for player in self.players]
        for player, one in zip(self.players, sent, strict=True):
            if one:
                self.published[player].append(Published(len(self.models), one.records, one.bid, evidence, 0.0, pay))
        changes = [one.change for one in sent[:2] if one]
        self.models.append(self.models[-1] + sum(changes) / max(1, len(changes)))
        return sent

    def last(self):
        """What the last peer sends in each round."""
        return [self.round()[-1] for _ in range(self.plan.training.rounds)]


def cosine(a, b):
    return float(torch.cosine_similarity(a, b, dim=0))


def test_the_plan_knows_every_behaviour():
    assert list(local.BEHAVIOURS) == list(BEHAVIOURS)


@pytest.mark.parametrize("numbers", [False, True])
def test_every_behaviour_works_on_any_task_and_repeats_in_any_order(numbers):
    for name, kind in BEHAVIOURS.items():
        one, other = (Loop({name: 2}, numbers) for _ in "ab")
        for _ in range(3):
            backwards = [other.play(player) for player in reversed(other.players)][::-1]
            for sent, again in zip(one.round(), backwards, strict=True):
                assert sent is again is None or (
                    sent.change.isfinite().all() and torch.equal(sent.change, again.change)
                )
            other.models, other.published = one.models[:], dict(zip(other.players, one.published.values(), strict=True))
        assert (len(one.trained) == 6) == (not kind.trainings), name


def test_without_a_seed_nothing_repeats():
    first, second = (Loop({"noise": 1}, seed=None).round()[-1].change for _ in "ab")
    assert (first != second).all()


@pytest.mark.parametrize("numbers", [False, True])
def test_poisoners_point_away_exactly_when_they_say(numbers):
    for name, turns in {"flip-labels": 0, "flip-sign": 0, "inner-product": 0, "sleeper": 2, "sleeper-sign": 2}.items():
        loop = Loop({name: 1}, numbers)
        for number in range(1, 5):
            honest, _, sent = loop.round()
            assert loop.players[-1].behaviour.poisons(number, 4) == (number > turns)
            slopes = slice(0, -1 if numbers else None)  # Mirrored numbers keep their mean.
            assert (cosine(sent.change[slopes], honest.change[slopes]) < 0.1) == (number > turns), (name, number)


def test_who_is_there_when():
    assert [bool(sent) for sent in Loop({"late": 1}).last()] == [False, False, True, True]
    assert [bool(sent) for sent in Loop({"dropout": {"strength": 0.7}}).last()] == [True, True, True, False]
    flaky = Loop({"flaky": 1}).players[-1]
    assert sum(bool(flaky.decide(flaky.view(number, list))) for number in range(2000)) == pytest.approx(1400, abs=70)


def test_free_riders_use_what_is_public():
    loop = Loop({"replay-last": 1, "replay-first": 1, "reverse": 1, "shrink": 1, "pair": 2})
    *_, last, first, reverse, shrink, plus, minus = [loop.round() for _ in range(3)][-1]
    start, one, two, _ = loop.models
    for sent, step in (last, two - one), (first, one - start), (reverse, one - two):
        assert torch.allclose(sent.change, 3 * step, atol=0.05)
    assert torch.equal(shrink.change, -two) and plus.change.any() and torch.equal(plus.change, -minus.change)


def test_deviations_differ_from_the_honest_peer_in_one_thing():
    def sent(name):
        loop = Loop({name: 1}, record_cost=0.01, gas_price_gwei=0)
        return loop.round()[-1], loop.players[-1].past(loop.published[loop.players[-1]])[0].cost

    (honest, cost), (less, lower) = sent("honest"), sent("less-data")
    assert (honest.records, honest.bid, cost, less.records, lower) == (200, 2, 2, 200, 0.5)
    assert not torch.equal(less.change, honest.change)
    assert (sent("inflate")[0].records, sent("inflate")[1], sent("false-bid")[0].bid) == (2000, 2, 4)
    assert torch.equal(sent("scaled")[0].change, 5 * honest.change)
    assert (sent("more-noise")[0].change - honest.change).norm() == pytest.approx(float(honest.change.norm()), rel=0.4)


def test_colluders_send_one_update_and_it_is_byzfls(monkeypatch):
    package = ModuleType("byzfl")  # Its attacks alone, since the whole package imports torchvision.
    package.__path__ = find_spec("byzfl").submodule_search_locations
    monkeypatch.setitem(sys.modules, "byzfl", package)
    byzfl = runpy.run_path(f"{package.__path__[0]}/attacks/attacks.py")
    for name, attack in (
        ("alie", byzfl["ALittleIsEnough"](1.5)),
        ("inner-product", byzfl["InnerProductManipulation"](2.0)),
    ):
        loop = Loop({name: 3})
        *_, first, _, third = loop.round()
        assert len(loop.trained) == 2 + 4 and torch.equal(first.change, third.change)
        assert torch.allclose(first.change, attack(torch.stack(loop.trained[2:])), atol=1e-6)


@pytest.mark.parametrize("numbers", [False, True])
def test_a_backdoor_works_where_it_is_let_in(numbers):
    def success(name):
        loop = Loop({name: 1}, numbers, rounds=15)
        for _ in range(15):
            loop.models.append(loop.models[-1] + loop.play(loop.players[-1]).change)
        return backdoor.success(loop.network, loop.models[-1], loop.task.validation())

    assert success("backdoor") > 0.5 and success("honest") < 0.2


def test_the_thief_lowers_the_validation_loss_more_than_an_honest_peer():
    loop = Loop({"stolen-validation": 1})
    held = loop.task.validation()
    honest, _, thief = (
        nn.functional.cross_entropy(loop.network.outputs(s.change, held.x), held.y) for s in loop.round()
    )
    assert thief < honest / 2


def test_the_prober_keeps_a_shape_that_shows_evidence_and_turns_one_that_shows_the_opposite():
    def third(evidence):
        loop = Loop({"probe": 1})
        return [loop.round(evidence=evidence) for _ in range(3)][-1][-1].change

    assert torch.equal(third(2.0), -third(-2.0)) and abs(cosine(third(2.0), third(0.0))) < 0.95


@pytest.mark.parametrize(
    ("act", "words"),
    [
        (lambda turn: turn.train(turn.records) + turn.train(turn.records), "trains more often than the 1"),
        (lambda turn: turn.train(turn.records.take(torch.arange(400) % 200)), "more records than it has"),
        (lambda turn: turn.base[1:], "shape of turn.base"),
        (lambda turn: Offer(turn.base, bid=float("nan")), "bids nan"),
        (lambda turn: Offer(turn.base, records=0), "claims 0 records"),
        (lambda turn: None, "should give a tensor.*gave NoneType"),
        (lambda turn: turn.memory.update(count=1) or turn.base, "only tensors in turn.memory"),
    ],
)
def test_a_behaviour_that_breaks_the_protocol_is_named(act, words):
    loop, behaviour = Loop({}), Behaviour()
    behaviour.act = act
    with pytest.raises(BadInput, match=words):
        loop.play(replace(loop.players[0], behaviour=behaviour))


def test_a_behaviour_with_a_misnamed_method_is_not_run_as_an_honest_peer(tmp_path):
    source = "from fedledger.plugins import Behaviour\nclass Mine(Behaviour):\n    def update(self, turn): ...\n"
    (tmp_path / "mine.py").write_text(source)
    plan = make_plan({"local": {"peers": 2, "behaviours": {"mine.py:Mine": 1}}}, tmp_path / "plan.toml")
    with pytest.raises(BadInput, match="should define act or joins"):
        players(plan, Toy(), Network(Joined(3)))


def test_a_learner_stays_while_it_pays_and_otherwise_only_tries_again_now_and_then():
    def attendance(pay):
        loop = Loop({}, rounds=60, policy="learner", round_cost=1)
        return [loop.round(pay)[0] for _ in range(60)]

    paid, unpaid = attendance(1.01), attendance(0.99)
    assert all(paid) and all(unpaid[:2]) and 4 < sum(map(bool, unpaid[2:])) < 22
    assert paid[0].bid < paid[9].bid and [sent for sent in unpaid if sent][-1].bid == pytest.approx(1.00004)


def test_a_learner_uses_less_data_when_pay_does_not_depend_on_it():
    loop = Loop({}, rounds=60, policy="learner", record_cost=0.01)
    assert torch.tensor([loop.round(3.0)[0].records for _ in range(60)][30:]).mode().values == 50


def test_a_policy_cannot_ask_for_no_data():
    loop = Loop({})
    loop.players[0].policy.decide = lambda view: Decision(share=0)
    with pytest.raises(BadInput, match="share above 0"):
        loop.round()
