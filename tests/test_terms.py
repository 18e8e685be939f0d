"""Every rule, scorer and payout on a real chain, with a follower, the audit, and the reasons that peers are given."""

import re

import pytest

from fedledger.learning.payouts import PAYOUTS
from fedledger.learning.rules import RULES
from fedledger.learning.scorers import SCORERS

# What the first peer, which is honest and bids 0.5, and the last, which reverses its update and bids 100, are told.
CASES = {
    ("median", "equal", "fixed-pot"): ("like every other, with 25%.* 25% of the round's pot", "25% of the round's pot"),
    ("trimmed-mean", "size", "negotiated"): (
        "number of records.* bid 0.5, and was bought",
        "bid of 100.*So it was left",
    ),
    ("krum", "shapley", "reputation"): ("all coalitions.*lowered.*by its reputation", "raised.*earns nothing.*Krum"),
    ("multi-krum", "gtg", "fixed-pot"): ("sample of coalitions.*lowered", "only to positive evidence.*least central"),
    ("cosine", "leave-one-out", "progress"): ("others' mean", "raised the loss.*its direction.*running score fell"),
    ("quality", "evidence", "negotiated"): ("predicted.*was bought", "pointed away.*Only positive.*suspended, since"),
}


def test_the_cases_cover_everything_but_the_rules_that_other_tests_run():
    assert [set(names) for names in zip(*CASES, strict=True)] == [
        set(RULES) - {"trust", "mean"},
        {*SCORERS},
        {*PAYOUTS},
    ]


def test_a_peer_with_very_little_weight_is_not_told_that_it_was_left_out(world, monkeypatch):
    monkeypatch.setattr(RULES["trust"], "combine", lambda rule, inputs: inputs.average([1e-8, 1, 1, 1]))
    w = world()
    w.finish_round()
    assert not any("left out" in entry.reason for entry in w.ledger().round(1).peers)


@pytest.mark.parametrize(("rule", "scorer", "payout"), CASES)
def test_a_federation_runs_passes_its_audit_and_explains_itself(world, rule, scorer, payout):
    w = world(f"aggregation.rule={rule}", f"aggregation.scorer={scorer}", f"pay.payout={payout}", "training.rounds=2")
    w.submit(0, w.update(0, bid=0.5))
    w.submit(3, w.update(3, -w.change(3), bid=100.0))
    w.finish_round()
    w.finish_round()

    audit, ledger = w.audit(), w.ledger()
    assert (audit.ok, audit.rounds) == (True, 2)
    first, *_, last = entries = ledger.round(1).peers
    for entry, pattern in zip((first, last), CASES[rule, scorer, payout], strict=True):
        assert re.search(pattern, entry.reason), entry.reason
    assert not any("could not cover" in entry.reason for entry in [*entries, *ledger.round(2).peers])
    if payout != "progress":
        assert [summary.paid for summary in ledger.rounds()] == pytest.approx([35, 35])
