"""The round's arithmetic, without a chain."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedledger.learning import evidence
from fedledger.learning.agreement import Agreement, Mismatch
from fedledger.learning.likelihood import Fit, calibrate
from fedledger.learning.scorers import Evidence
from fedledger.learning.settlement import settle, shares_of
from fedledger.learning.split import deal
from fedledger.learning.state import MAX_RANK, Memory, Model, State, Update, anchors_after
from fedledger.learning.tasks import Records, load_task
from fedledger.learning.training import descend, plain_gradients
from fedledger.learning.validation import Validation
from fedledger.learning.weights import Network
from fedledger.node.updates import MAX_CHANGE
from fedledger.planfile import load_plan


class Bench:
    def __init__(self, *overrides):
        torch.manual_seed(0)
        self.plan = load_plan(None, overrides)
        task = load_task(self.plan, 0)
        self.network = Network(task.model())
        self.shards = [task.train(rows) for rows in deal(task.labels(), 4, None, 0)]
        self.state = State(Memory(), {0: Model(self.network.weights(), Validation(self.network, task.validation()))})
        self.number = 1

    def train(self, records):
        return descend(self.network, self.state.base.weights, plain_gradients(self.network.module, records, 64), 5, 0.2)

    def updates(self, **others):
        changes = {f"honest-{i}": self.train(records) for i, records in enumerate(self.shards)} | others
        return [Update(peer, 100, change) for peer, change in changes.items()]

    def settle(self, updates, agree=None, state=None):
        return settle(self.plan, self.number, state or self.state, updates, agree or Agreement(1e-3))

    def advance(self, updates):
        outcome = self.settle(updates)
        models = {**self.state.models, self.number: outcome.model}
        self.state, self.number = State(outcome.memory, models), self.number + 1
        return outcome

    def elsewhere(self):
        """The same state on a machine that sums in another order."""
        old = self.state.base.validation
        order = torch.randperm(len(old.y))
        validation = Validation(self.network, Records(old.x[order] * (1 + 1e-7), old.y[order]))
        return State(self.state.memory, {n: Model(model.weights, validation) for n, model in self.state.models.items()})


def same(a, b):
    return torch.equal(a.model.weights, b.model.weights) and replace(a, model=None) == replace(b, model=None)


@pytest.mark.parametrize("rule", ["trust", "mean"])
def test_honest_peers_share_the_progress_and_cheats_get_none(rule):
    bench, scores = Bench(f"aggregation.rule={rule}"), {}
    for _ in range(3):
        base, x, y = bench.state.base.weights, bench.shards[0].x, bench.shards[0].y
        cheats = {"flip": bench.train(Records(x, 9 - y)), "replay": base.clone(), "zero": torch.zeros_like(base)}
        outcome = bench.advance(bench.updates(**cheats))
        assert sum(max(0, share.score) for share in outcome.shares.values()) <= outcome.progress + 1e-12
        for peer, share in outcome.shares.items():
            scores[peer] = scores.get(peer, 0) + share.score
    assert all(score > 0.1 for peer, score in scores.items() if peer.startswith("honest"))
    assert scores["flip"] <= 0 and scores["replay"] == scores["zero"] == 0


def test_a_peer_that_pulls_the_other_way_loses_its_weight_and_is_suspended():
    bench = Bench()
    shares = bench.settle(bench.updates(reverse=-bench.train(bench.shards[0]))).shares
    assert [peer for peer, share in shares.items() if share.harmful] == ["reverse"]
    assert shares["reverse"].weight < 1e-3


def test_a_trusted_peer_that_turns_is_screened_out_at_once():
    bench = Bench()
    bench.advance(bench.updates(turncoat=bench.train(bench.shards[0])))
    x, y = bench.shards[0].x, bench.shards[0].y
    honest = [replace(update, records=30) for update in bench.updates()]
    shares = bench.settle([*honest, Update("turncoat", 100, bench.train(Records(x, 9 - y)))]).shares
    assert [peer for peer, share in shares.items() if not share.weight] == ["turncoat"]


def test_mean_is_plain_fedavg_and_trust_clips():
    bench = Bench("aggregation.rule=mean")
    updates = [replace(u, records=10 * (i + 1)) for i, u in enumerate(bench.updates(big=torch.full((650,), 1e6)))]
    expected = sum(u.change.double() * u.records for u in updates) / sum(u.records for u in updates)
    assert torch.allclose(bench.settle(updates).model.weights.double(), expected, rtol=1e-5)
    assert Bench().settle(updates).model.weights.norm() <= max(u.change.norm() for u in updates[:4])


def test_the_order_of_arrival_changes_nothing():
    bench = Bench()
    updates = bench.updates()
    assert same(bench.settle(updates), bench.settle(updates[::-1]))


@pytest.mark.parametrize("rule", ["trust", "mean"])
@pytest.mark.parametrize("value", [0.0, 1e-40, 1e9])
def test_extreme_updates_from_everyone_give_finite_numbers(rule, value):
    bench = Bench(f"aggregation.rule={rule}", "task.model=mlp")
    for _ in range(3):
        updates = [Update(peer, 1, value * torch.randn(bench.network.size).sign()) for peer in "abc"]
        outcome = bench.advance(updates)
        assert outcome.model.weights.isfinite().all() and math.isfinite(outcome.loss)


def test_one_lucky_update_does_not_take_a_quiet_round_whole():
    assert shares_of([0.5, 0.0, -1.0], Evidence.convincing) == [0.1, 0.0, -0.2]
    assert shares_of([30.0, 10.0], Evidence.convincing) == [0.75, 0.25]


def test_too_few_updates_leave_everything_as_it_was():
    bench = Bench()
    outcome = bench.settle(bench.updates()[:1])
    assert outcome.model is bench.state.base and outcome.memory == bench.state.memory and not outcome.shares


@pytest.mark.parametrize("model", ["linear", "mlp"])
@pytest.mark.parametrize("rule", ["trust", "mean"])
def test_a_follower_with_other_last_bits_gets_the_same_bits(model, rule):
    bench = Bench(f"task.model={model}", f"aggregation.rule={rule}")
    for _ in range(20):
        updates, leader = bench.updates(noise=MAX_CHANGE * torch.randn(bench.network.size).sign()), Agreement(1e-3)
        proposed = bench.settle(updates, leader)
        assert same(proposed, bench.settle(updates, Agreement(1e-3, leader.numbers), bench.elsewhere()))
        bench.advance(updates)


def test_replicas_on_either_side_of_a_threshold_still_agree(monkeypatch):
    bench, test = Bench(), Fit.test
    updates, threshold = bench.updates(), evidence.CHANCE + 0.05

    def settle_at(error, agree):
        monkeypatch.setattr(Fit, "test", lambda fit, change: test(fit, change)._replace(statistic=threshold + error))
        return bench.settle(updates, agree)

    leader = Agreement(1e-3)
    above, below = settle_at(1e-6, leader), settle_at(-1e-6, Agreement(1e-3))
    assert above.shares["honest-0"].score > 0 and below.shares["honest-0"].score == 0
    assert same(above, settle_at(-1e-6, Agreement(1e-3, leader.numbers)))


@pytest.mark.parametrize("proposed", [[1.002], [math.nan], []])
def test_a_number_beyond_the_tolerance_is_refused(proposed):
    with pytest.raises(Mismatch, match="the loss"):
        Agreement(1e-3, proposed).one("the loss", 1.0)


def test_the_calibrated_loss_ignores_temperature_and_priors_and_not_a_reversal():
    torch.manual_seed(0)
    y = torch.randint(4, (500,))
    logits = torch.randn(5, 500).double() + 2 * torch.nn.functional.one_hot(y, 5).T
    loss = calibrate(logits, y).loss
    assert calibrate(100 * logits + torch.randn(5, 1), y).loss == pytest.approx(loss, rel=1e-2)
    assert calibrate(-logits, y).loss == pytest.approx(math.log(4), rel=1e-2)


def test_the_score_statistic_is_standard_normal_for_changes_that_know_nothing():
    torch.manual_seed(0)
    logits = torch.randn(5, 1000).double()
    fit = Fit(logits[None], torch.multinomial(logits.T.softmax(1), 1)[:, 0])
    scores = torch.tensor([fit.test(torch.randn_like(logits) + logits).statistic for _ in range(500)])
    assert abs(scores.mean()) < 0.2 and 0.85 < scores.std() < 1.15


@given(st.integers(1, 300), st.integers(1, 10**6))
def test_the_anchors_keep_a_fixed_rank_with_the_first_and_the_latest_models(rounds, size):
    anchors = [0]
    for number in range(1, rounds + 1):
        anchors = anchors_after(anchors, number, size)
    assert len(anchors) <= max(4, min(MAX_RANK, size // 8)) and anchors == sorted(set(anchors))
    assert anchors[0] == 0 and anchors[-3:] == list(range(rounds + 1))[-3:]
