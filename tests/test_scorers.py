"""The scorers beside the default, without a chain."""

from dataclasses import replace
from itertools import permutations
from statistics import fmean

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedledger.learning.scorers import SCORERS, gtg, shapley_values
from fedledger.learning.scorers.game import Game
from fedledger.plan.terms import MAX_EXACT
from support.toy import Toy, numbered

GAMES = ["leave-one-out", "shapley", "gtg"]


@given(st.integers(0, 4).flatmap(lambda n: st.lists(st.floats(-9, 9), min_size=2**n, max_size=2**n)))
def test_a_shapley_value_is_the_mean_marginal_worth_over_all_orders(worths):
    players = range(len(worths).bit_length() - 1)

    def marginal(order, i):
        before = sum(1 << other for other in order[: order.index(i)])
        return worths[before + (1 << i)] - worths[before]

    expected = [fmean(marginal(order, i) for order in permutations(players)) for i in players]
    assert shapley_values(worths) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("count", [0, 7])
def test_a_table_that_lacks_a_coalition_is_refused(count):
    with pytest.raises(ValueError, match="no power of 2"):
        shapley_values([0.0] * count)


def test_a_coalition_is_worth_the_loss_that_its_mean_removes():
    toy = Toy()
    sizes = [4 * 10**9, 1, 30, 200]
    inputs = toy.inputs([replace(u, records=size) for u, size in zip(toy.updates(4), sizes, strict=True)])
    game = Game(inputs)
    for coalition in 0b1111, 0b0010, 0b1110, 0b0101:
        model = inputs.average([size * (coalition >> i & 1) for i, size in enumerate(sizes)]).model
        assert game.worth(coalition) == pytest.approx(inputs.base.fit.loss - model.fit.loss, rel=1e-4)


def test_equal_and_size_ignore_what_an_update_holds():
    toy = Toy()
    inputs = toy.inputs([replace(update, records=10 + i) for i, update in enumerate(toy.updates(2, bad=-toy.train()))])
    assert SCORERS["equal"]().weigh(inputs) == [1, 1, 1] and SCORERS["size"]().weigh(inputs) == [10, 11, 12]


@pytest.mark.parametrize("regression", [False, True])
@pytest.mark.parametrize("scorer", GAMES)
def test_harm_is_negative_and_evidence_is_coarse(scorer, regression):
    toy = Toy(f"aggregation.scorer={scorer}", regression=regression)
    outcome = toy.advance(toy.updates(4, flip=-toy.train()))
    shown = {peer: share.evidence for peer, share in outcome.shares.items()}
    assert shown["flip"] < 0 and shown["flip"] == min(shown.values()) and max(shown.values()) == 10
    assert set(shown.values()) <= {step / 2 for step in range(-20, 21)}


@pytest.mark.parametrize("scorer", GAMES)
def test_a_round_that_changes_next_to_nothing_shows_nothing(scorer):
    toy = Toy(f"aggregation.scorer={scorer}", "round.min_peers=1")
    toy.advance(toy.updates(1))
    for size in 0, 1e-7:
        assert not any(share.evidence for share in toy.advance(numbered(size * torch.randn(3, 33))).shares.values())


def test_gtg_comes_close_to_the_exact_values_with_fewer_passes():
    toy = Toy()
    updates = toy.updates(6, flip=-toy.train(), noise=0.02 * torch.randn(33))
    exact, sampled = (toy.inputs(updates) for _ in range(2))
    truth = torch.tensor(SCORERS["shapley"]().values(Game(exact)))
    found = torch.tensor(SCORERS["gtg"]().values(Game(sampled)))
    assert (found - truth).abs().sum() < 0.2 * truth.abs().sum()
    assert len(sampled.agree.numbers) < 0.8 * len(exact.agree.numbers)


class Sums:
    """A game that costs nothing to play, in which each player adds a worth of its own."""

    loss = 1.0

    def __init__(self, own):
        self.own, self.players, self.everyone, self.asked = own, len(own), 2 ** len(own) - 1, set()
        self.inputs = Toy().inputs(numbered([None] * len(own)))

    def worth(self, coalition):
        self.asked.add(coalition)
        return sum(self.own[i] for i, bit in enumerate(f"{coalition:b}"[::-1]) if bit == "1")


def test_gtg_treats_a_thousand_peers_alike_within_its_passes():
    game = Sums([1.0, 2.0] * 500)
    values = SCORERS["gtg"]().values(game)
    assert values == [values[0], 2 * values[0]] * 500 and values[0] > 0
    assert len(game.asked - {0, game.everyone}) <= gtg.MAX_PASSES


def test_gtg_cuts_orders_and_rounds_short_when_little_is_left():
    game = Sums([1.0, 1e-4, 1e-4, 1e-4])
    large, *small = SCORERS["gtg"]().values(game)
    assert large == pytest.approx(1) and fmean(small) == pytest.approx(5e-5)  # Half of them come after the large one.
    game = Sums([1e-4] * 4)
    assert SCORERS["gtg"]().values(game) == [0] * 4 and game.asked == {game.everyone}


def test_a_round_with_too_many_updates_for_exact_values_is_sampled():
    game = Sums([1.0 + i for i in range(MAX_EXACT + 1)])
    assert SCORERS["shapley"]().values(game) == pytest.approx(game.own) and len(game.asked) < 1000
