"""The payouts beside the default, without a chain."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedledger.learning.payouts import PAYOUTS, Merits
from fedledger.learning.payouts.negotiated import auction
from fedledger.learning.rules import RULES
from fedledger.learning.settlement import shares_of
from fedledger.learning.state import Update
from fedledger.plan.terms import BY_THE_ROUND
from support.toy import Toy

EVIDENCE = st.integers(-6, 40).map(lambda steps: steps / 2)
BIDS = st.sampled_from([0.0, 1e-300, 1.0, 2.0, 1e308]) | st.floats(0, 12)
SELLERS = st.lists(st.tuples(EVIDENCE, BIDS), min_size=1, max_size=6)


def pay(payout, rounds, *overrides, harmful=()):
    """Each round's pay in ether, from each round's evidence by peer."""
    toy, paid = Toy(f"pay.payout={payout}", f"training.rounds={len(rounds)}", *overrides), []
    for toy.number, shown in enumerate(rounds, 1):
        evidence, flags = list(shown.values()), [(toy.number, peer) in harmful for peer in shown]
        merits = Merits(evidence, shares_of(evidence, 10), [1 / len(shown)] * len(shown), flags, 0.0)
        booking = PAYOUTS[payout]().book(toy.inputs([Update(peer, 1, None) for peer in shown]), merits)
        toy.state = replace(toy.state, memory=toy.state.memory.model_copy(update={"notes": booking.notes}))
        paid.append([score * float(toy.plan.pay.reward_per_halving) for score in booking.scores])
    return [pytest.approx(amounts) for amounts in paid], sum(map(sum, paid)), min(map(min, paid))


def test_a_fixed_pot_goes_to_positive_evidence_and_an_unclaimed_one_to_later_rounds():
    rounds = [{"a": 3, "b": 1, "c": -2}, {"a": 0, "b": -1}, {"a": 0.5, "b": 0}, {"b": 1, "c": 1}]
    assert pay("fixed-pot", rounds, "pay.pool=16")[0] == [[3, 1, 0], [0, 0], [6, 0], [3, 3]]


def test_a_reputation_outlasts_a_quiet_round_and_fades_in_absence():
    rounds = [{"a": 10, "b": 10, "c": -10}, {"a": 0, "c": 2}, {"a": 0, "b": 0, "c": 0}, {"a": 0, "b": 10}]
    paid, *_ = pay("reputation", rounds, "pay.pool=72", "pay.reputation_decay=0.5")
    assert paid == [[9, 9, 0], [18, 0], [9, 9, 0], [1, 17]]


def test_a_suspended_peer_loses_its_reputation():
    rounds = [{"a": 10, "b": 10}, {"a": 0, "b": 0}, {"a": 0, "b": 0}]
    assert pay("reputation", rounds, "pay.pool=6", harmful=[(2, "b")])[0] == [[1, 1], [2, 0], [2, 0]]


@pytest.mark.parametrize("payout", BY_THE_ROUND)
@given(st.lists(st.dictionaries(st.sampled_from("abc"), EVIDENCE, min_size=1), min_size=1, max_size=6))
def test_the_default_pool_covers_any_run(payout, rounds):
    _, total, least = pay(payout, rounds)
    assert least >= 0 and total <= 70 + 1e-9
    if payout == "fixed-pot" and max(rounds[-1].values()) > 0:
        assert total == pytest.approx(70)


@pytest.mark.parametrize("payout", BY_THE_ROUND)
@pytest.mark.parametrize("setting", ["pay.pool=0", "pay.reward_per_halving=0"])
def test_a_plan_without_money_still_learns(payout, setting):
    toy = Toy(f"pay.payout={payout}", setting)
    outcome = toy.advance(toy.updates())
    assert outcome.progress > 0 and not any(share.score for share in outcome.shares.values())


def test_the_auction_pays_one_rate_which_the_budget_or_the_first_loser_sets():
    assert auction([2, 1, 1], [0, 0, 0], 8) == [4, 2, 2]
    assert auction([2, 1, 1, 0, -1], [1, 1, 2.5, 0, 0], 9) == [5, 2.5, 0, 0, 0]
    assert auction([2, 1, 1], [1, 1, 1e308], 9) == [6, 3, 0]


@given(SELLERS, st.floats(0, 20))
def test_the_auction_keeps_its_budget_and_pays_no_winner_under_its_bid(sellers, budget):
    prices = auction(*zip(*sellers, strict=True), budget)
    assert sum(prices) <= budget + 1e-9
    assert all(
        not price or (shown > 0 and price >= bid - 1e-9) for price, (shown, bid) in zip(prices, sellers, strict=True)
    )


@given(SELLERS, st.floats(0, 20))
def test_no_false_bid_gains_over_the_true_one(sellers, budget):
    evidence, costs = zip(*sellers, strict=True)

    def profit(i, bid):
        price = auction(evidence, [*costs[:i], bid, *costs[i + 1 :]], budget)[i]
        return price and price - costs[i]

    for i, cost in enumerate(costs):
        assert max(profit(i, step / 4) for step in range(81)) <= profit(i, cost) + 1e-9


def test_weight_follows_evidence_for_each_unit_bid():
    toy = Toy("pay.payout=negotiated", "aggregation.scorer=equal", "aggregation.rule=mean", "pay.pool=40")
    offers = zip(toy.updates(4), [0, 1, 1e308, 0], [60, 60, 60, 6000], strict=True)
    shares = toy.advance([replace(update, bid=bid, records=size) for update, bid, size in offers]).shares.values()
    assert [share.weight for share in shares] == pytest.approx([0.4, 0.2, 0, 0.4])
    assert [10 * share.score for share in shares] == pytest.approx([4 / 3, 4 / 3, 0, 4 / 3])


def test_a_round_in_which_every_bid_is_too_high_pays_nothing_and_still_moves_the_model():
    toy = Toy("pay.payout=negotiated")
    outcome = toy.advance([replace(update, bid=1e9) for update in toy.updates()])
    assert outcome.progress > 0 and not any(share.score for share in outcome.shares.values())


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("bids", [[0, 1e9, 0, 0, 1e9], [1e9, 1e9, 1e9, 1e9, 0]])
def test_an_update_that_was_not_bought_has_no_weight_under_any_rule(rule, bids):
    toy = Toy("pay.payout=negotiated", "aggregation.scorer=equal", f"aggregation.rule={rule}")
    shares = toy.advance([replace(u, bid=bid) for u, bid in zip(toy.updates(), bids, strict=True)]).shares.values()
    assert sum(share.weight for share in shares) == pytest.approx(1)
    assert not any(share.weight or share.score for share, bid in zip(shares, bids, strict=True) if bid)
