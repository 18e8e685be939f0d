"""What the default rule makes of twins, turncoats, lucky directions and regression."""

from dataclasses import replace

import pytest
import torch

from fedledger import BadInput
from fedledger.learning import adequacy, twins
from fedledger.learning.agreement import Agreement, Mismatch
from fedledger.learning.bounding import clip
from fedledger.learning.likelihood import Fit, calibrate
from fedledger.learning.records import Records
from fedledger.learning.state import Update
from support import lies
from support.toy import Toy, numbered


def test_one_update_under_three_identities_earns_what_it_does_under_one():
    toy = Toy()
    updates, one = toy.updates(), toy.train()
    alone = toy.advance([*updates, Update("a", 60, one)]).shares["a"].score
    shares = Toy().advance([*updates, *(Update(name, 60, one + 1e-3 * torch.randn(33)) for name in "abc")]).shares
    assert sum(shares[name].score for name in "abc") == pytest.approx(alone, rel=0.1)


def test_large_peers_are_not_twins_for_having_little_noise():
    torch.manual_seed(0)
    sizes = [100] * 5 + [2000] * 2
    updates = [Update(str(i), size, 1 + torch.randn(10_000) * 100 / size) for i, size in enumerate(sizes)]
    assert twins.count(updates, 10_000) == [1.0] * 7
    assert twins.count([*updates, updates[0]], 10_000) == [2.0, *[1.0] * 6, 2.0]


@pytest.mark.parametrize("regression", [False, True])
def test_noise_earns_little_in_a_small_model_where_it_often_points_the_right_way(regression):
    earned = []
    for seed in range(30):
        toy = Toy(regression=regression)
        torch.manual_seed(seed)
        shares = toy.advance(toy.updates(noise=torch.randn(toy.network.size))).shares
        honest = [share.score for peer, share in shares.items() if peer != "noise"]
        assert min(honest) > 0
        earned.append(max(0, shares["noise"].score) * len(honest) / sum(honest))
    assert sum(earned) / len(earned) < 0.1


def test_ten_times_the_records_earn_more_and_far_from_ten_times():
    toy = Toy()
    updates = toy.updates()
    even, uneven = Toy().advance(updates), toy.advance([replace(updates[0], records=600), *updates[1:]])
    usual, large = (outcome.shares["honest-0"].score / outcome.shares["honest-1"].score for outcome in (even, uneven))
    assert 1.2 * usual < large < 2 * usual


@pytest.mark.parametrize("regression", [False, True])
def test_a_peer_that_turns_is_left_out_unpaid_and_gets_back_in_by_honest_work(regression):
    toy = Toy(regression=regression)
    toy.advance(toy.updates(turncoat=toy.train()))
    turned = toy.advance(toy.updates(turncoat=-toy.train())).shares
    assert [peer for peer, share in turned.items() if not share.weight] == ["turncoat"] and turned[
        "turncoat"
    ].score <= 0
    assert [toy.advance(toy.updates(turncoat=toy.train())).shares["turncoat"].weight for _ in range(6)][-1] > 0.05


def test_running_statistics_do_not_hide_huge_weights_from_clipping():
    changes = [torch.tensor([1.0, 0, 1e6]), torch.tensor([0, 1.0, 1e6]), torch.tensor([900.0, 0, 0])]
    assert clip(numbered(changes), 2, Agreement(1e-3))[2].change.tolist() == pytest.approx([1, 0, 0])


def test_regression_is_scored_the_same_in_any_unit_and_its_statistic_is_standard_normal():
    torch.manual_seed(0)
    outputs = torch.randn(1, 1000).double()
    y = outputs[0] + torch.randn(1000)
    assert calibrate(outputs, y).loss == pytest.approx(0.5, abs=0.05)
    assert calibrate(1e4 + 300 * outputs, 2000 + y / 10).loss == pytest.approx(calibrate(outputs, y).loss, rel=1e-3)
    assert calibrate(-outputs, y).loss == pytest.approx(1)
    fit = Fit(outputs[None], y)
    found = torch.tensor([fit.test(torch.randn_like(outputs)).statistic for _ in range(500)])
    assert abs(found.mean()) < 0.2 and 0.85 < found.std() < 1.15


@pytest.mark.parametrize(
    ("y", "cause"),
    [
        (torch.arange(49) % 2, "has 49 records"),
        ((torch.arange(100) < 2).long(), "2 of its 100 records .* about 500 records"),
        (torch.arange(100.0) * 1e8, "as large as 9.9e"),
        (torch.ones(100), "0 of its 100 records"),
    ],
)
def test_a_validation_set_that_cannot_score_is_refused(y, cause):
    with pytest.raises(BadInput, match=cause):
        adequacy.check(Records(torch.zeros(len(y), 1), y))


def test_fedadam_takes_the_papers_steps_and_its_moments_are_checked_and_audited(world):
    w = world("aggregation.optimiser=adam", "aggregation.rule=mean", "aggregation.lr=0.1")
    mean = square = 0
    for _ in range(3):
        base, change = w.federation.weights(w.current.base), torch.stack([w.change(i) for i in range(4)]).mean(0)
        w.submit_rest()
        with pytest.raises(Mismatch, match="wrong state"):
            w.settler().verify(w.current, lies.swap_moments(w.settler(), w.current))
        w.finish_round()
        mean, square = 0.9 * mean + 0.1 * change, 0.99 * square + 0.01 * change**2
        assert torch.allclose(
            w.federation.weights(w.current.base), base + 0.1 * mean / (square.sqrt() + 1e-3), atol=1e-5
        )
    assert w.audit().ok


def test_undoing_a_random_first_model_is_no_ground_for_suspicion():
    toy = Toy()
    first = toy.state.base.moved(torch.randn(toy.network.size).mul(0.01))
    first = first.moved(-2 * first.weights) if first.fit.slopes[0] > 0 else first  # It knows nothing.
    toy.state = replace(toy.state, models={0: first})
    idle = {f"idle-{i}": torch.zeros(toy.network.size) for i in range(4)}
    shares = toy.advance(toy.updates(honest=4, undoing=toy.train() - 3 * first.weights, **idle)).shares
    assert all(share.score > 0 and share.weight > 0.1 for peer, share in shares.items() if peer not in idle)
