"""The aggregation rules beside the default, without a chain."""

import runpy
import sys
import tracemalloc
from importlib.util import find_spec
from types import ModuleType

import numpy as np
import pytest
import torch

from fedledger import BadInput
from fedledger.learning.rules import RULES, robust
from fedledger.learning.rules.cosine import cosines, norms
from support.toy import Toy, bits, numbered

ROBUST = ["median", "trimmed-mean", "krum", "multi-krum", "cosine", "quality"]


@pytest.fixture(scope="module")
def byzfl():
    """Its aggregators alone: the package as a whole takes many seconds to import torchvision and plotting."""
    with pytest.MonkeyPatch.context() as patch:
        package = ModuleType("byzfl")
        package.__path__ = find_spec("byzfl").submodule_search_locations
        patch.setitem(sys.modules, "byzfl", package)
        return runpy.run_path(f"{package.__path__[0]}/aggregators/aggregators.py")


def combine(rule, changes, *overrides):
    toy = Toy(*overrides)
    return RULES[rule]().combine(toy.inputs(numbered(changes)))


@pytest.mark.parametrize(("count", "f"), [(3, 0), (5, 1), (8, 3), (11, 3), (12, 4)])
def test_the_rules_give_what_byzfl_gives(byzfl, monkeypatch, count, f):
    monkeypatch.setattr(robust, "BLOCK", 7 * count)  # Several blocks, and a short one at the end.
    torch.manual_seed(count)
    changes = torch.randn(count, 33) * (1 + 3 * torch.rand(count, 1))
    for rule, theirs in {
        "mean": byzfl["Average"](),
        "median": byzfl["Median"](),
        "trimmed-mean": byzfl["TrMean"](f),
        "krum": byzfl["Krum"](f),
        "multi-krum": byzfl["MultiKrum"](f),
    }.items():
        ours = combine(rule, changes, f"aggregation.attackers={f}").model.weights
        np.testing.assert_allclose(ours, theirs(changes.double().numpy()), atol=1e-6, err_msg=rule)


def test_weights_say_whose_values_were_used():
    changes = torch.tensor([[1.0] * 22 + [2.0] * 11, [2.0] * 22 + [1.0] * 11, [9.0] * 33])
    assert combine("median", changes).weights == pytest.approx([1 / 3, 2 / 3, 0])
    assert combine("trimmed-mean", changes, "aggregation.attackers=0").weights == pytest.approx([1 / 3] * 3)
    assert combine("krum", changes).weights == [1, 0, 0]
    assert combine("multi-krum", changes).weights == [0.5, 0.5, 0]


def test_the_cosine_is_to_the_sum_of_the_other_directions():
    toy = Toy()
    changes = torch.randn(5, 33) * torch.tensor([1e-30, 1e-3, 1, 10, 1e3])[:, None]
    inputs, units = toy.inputs(numbered(changes)), torch.nn.functional.normalize(changes.double(), eps=0)
    expected = torch.cosine_similarity(units, units.sum(0) - units)
    assert cosines(inputs, norms(inputs)) == pytest.approx(expected.tolist(), abs=1e-5)


def test_the_cosine_filter_leaves_a_majority():
    weights = combine("cosine", torch.randn(6, 33), "aggregation.min_cosine=1").weights
    assert sorted(weights) == [0, 0, 0.25, 0.25, 0.25, 0.25]


@pytest.mark.parametrize("regression", [False, True])
@pytest.mark.parametrize("rule", ROBUST)
def test_poisoners_get_little_weight_and_the_model_learns(rule, regression):
    toy = Toy(f"aggregation.rule={rule}", regression=regression)
    first_loss = toy.state.base.fit.loss
    for _ in range(2):
        outcome = toy.advance(toy.updates(5, flip=-20 * toy.train(), noise=100 * torch.randn(toy.network.size)))
        weights = {peer: share.weight for peer, share in outcome.shares.items()}
        assert sum(weights.values()) == pytest.approx(1)
        assert weights["flip"] < 0.5 / 7 and (rule == "cosine" or weights["noise"] < 0.5 / 7)
    assert outcome.loss < 0.7 * first_loss


@pytest.mark.parametrize("rule", ROBUST)
def test_ties_extremes_and_few_updates_settle_alike_everywhere(rule):
    toy = Toy(f"aggregation.rule={rule}", "aggregation.attackers=5", "round.min_peers=1")
    one, zero = toy.train(), torch.zeros(33)
    near = [one * (1 + 1e-7 * i) for i in range(4)]
    for changes in [one], [one, -one], [zero, -zero, zero], near, [one, -one, zero + 1e-40, zero + 1e3], [one] * 3:
        outcome = toy.advance(numbered(changes))
        assert outcome.model.weights.isfinite().all()
        assert sum(share.weight for share in outcome.shares.values()) == pytest.approx(1)


@pytest.mark.parametrize("rule", ["median", "trimmed-mean"])
def test_the_sign_of_a_zero_does_not_depend_on_the_sort(rule):
    toy, changes = Toy(), torch.zeros(5, 33) * torch.randn(5, 33).sign()
    toy.state.base.weights.neg_()
    assert not bits(RULES[rule]().combine(toy.inputs(numbered(changes))).model.weights).any()


@pytest.mark.parametrize("rule", ["median", "trimmed-mean", "krum", "multi-krum"])
def test_the_updates_are_never_copied_whole(monkeypatch, rule):
    monkeypatch.setattr(robust, "BLOCK", 2**14)
    toy = Toy(features=10_000)
    changes = torch.randn(50, toy.network.size)
    tracemalloc.start()  # It sees numpy's arrays, which the blocks are.
    try:
        RULES[rule]().combine(toy.inputs(numbered(changes)))
        assert 4 * robust.BLOCK * 0.9 < tracemalloc.get_traced_memory()[1] < changes.nbytes / 5
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("rule", ROBUST[:-1])
def test_a_thousand_peers_of_which_a_third_attack(rule):
    torch.manual_seed(0)
    changes = torch.cat([1 + torch.randn(667, 33), torch.full((333, 33), -50.0)])
    step = combine(rule, changes)
    assert not any(step.weights[667:]) and step.model.weights.mean() > 0.1


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["aggregation.rule=krum", "aggregation.attackers=6"], "not under half of the 12 peers.*at most 5"),
        (["aggregation.attackers=-1"], "attackers = -1"),
        (["aggregation.min_cosine=1.5"], "min_cosine = 1.5"),
        (["aggregation.scorer=shapley", "local.peers=13"], "at most 12 peers"),
        (["pay.payout=fixed-pot", "pay.reward_per_halving=0", "pay.pool=1"], "units of reward_per_halving"),
        (["pay.reputation_decay=0"], "reputation_decay = 0"),
    ],
)
def test_impossible_settings_are_refused(overrides, cause):
    with pytest.raises(BadInput, match=cause):
        Toy(*overrides)
