"""The round's state machine, in scripted scenarios and under random faults."""

from hypothesis import given, settings
from hypothesis import strategies as st

from fedledger.consensus.round import KEPT_VOTES, WARY_WAIT_S, Ballot, Finalize, Prepare, Propose, Publish, Verify

NAMES = ["a", "b", "c"]
PATIENCE_S = 5


def closed(me, on_duty=True, wary=False):
    ballot = Ballot(me, NAMES, 3, PATIENCE_S, on_duty, wary)
    ballot.closed(0)
    return ballot


def test_nothing_happens_before_the_round_closes():
    ballot = Ballot("a", NAMES, 3, PATIENCE_S, True)
    ballot.heard("b", "right", b"b")
    assert ballot.next(100, True, 1) is None


def test_the_leader_proposes_and_finalizes_only_with_a_quorum():
    leader = closed("a")
    assert leader.next(0, True, 1) == Propose()
    leader.signed("right", b"a")
    assert leader.next(0, True, 1) == Publish("right", b"a", "raft")
    leader.heard("a", "right", b"a")
    leader.heard("stranger", "right", b"s")
    assert leader.next(0, True, 1) is None
    leader.heard("b", "right", b"b")
    assert leader.next(0, True, 1) == Finalize("right", {"a": b"a", "b": b"b"})


def test_a_follower_recomputes_before_it_signs_and_lets_the_leader_finalize():
    follower = closed("b")
    assert [follower.next(0, False, 1) for _ in range(2)] == [Prepare(), None]
    follower.heard("a", "right", b"a")
    assert follower.next(0, False, 1) == Verify("right")
    follower.signed("right", b"b")
    assert [follower.next(0, False, 1) for _ in range(2)] == [Publish("right", b"b", "raft"), None]
    assert isinstance(follower.next(4, False, 1), Finalize)


def test_a_spare_steps_in_only_when_a_proposal_waits():
    spare = closed("c", on_duty=False)
    spare.heard("a", "right", b"a")
    assert spare.next(0, False, 1) is None
    assert spare.next(0.3, False, 1) == Verify("right")


def test_a_spare_gives_the_follower_as_long_again_as_the_leader_took_unless_that_was_an_election():
    for term, wait_s in (1, 1.25), (2, 0.25):
        spare = closed("c", on_duty=False)
        assert spare.next(0, False, 1) is None
        spare.heard("a", "right", b"a")
        assert [spare.next(1 + s, False, term) for s in (0, wait_s - 0.01, wait_s)] == [None, None, Verify("right")]


def test_a_new_leader_takes_over_the_proposal_that_it_finds():
    heir = closed("b", on_duty=False)
    heir.heard("a", "right", b"a")
    assert heir.next(0, True, 2) == Verify("right")


def test_a_refusal_brings_an_own_proposal_through_the_chain():
    follower = closed("b")
    follower.heard("a", "wrong", b"a")
    follower.refused("wrong", 0)
    assert follower.next(0, False, 1) == Propose()
    follower.signed("right", b"b")
    assert [follower.next(0, False, 1).through for _ in range(2)] == ["raft", "chain"]
    assert follower.next(0, False, 1) is None


def test_a_flood_of_right_proposals_cannot_undo_a_quorum():
    follower = closed("b")
    follower.heard("a", "right", b"a")
    follower.signed(follower.next(0, False, 0).result, b"b")
    for other in range(100):
        follower.heard("a", f"right {other}", b"a")
    assert follower.next(0, False, 0) is None
    assert follower.next(4, False, 0) == Finalize("right", {"a": b"a", "b": b"b"})


def test_a_flood_of_lies_neither_fills_memory_nor_starves_an_honest_proposal():
    follower = closed("c")
    for lie in range(1000):
        follower.heard("a", f"lie {lie}", b"a")
    follower.heard("b", "right", b"b")
    follower.refused(follower.next(0, False, 0).result, 0)
    assert follower.next(0, False, 0) == Propose()
    assert follower.next(0, False, 0) == Verify("right")
    assert len(follower._results()) == KEPT_VOTES + 1


def test_a_wary_follower_gives_the_leader_only_a_moment_more_than_it_took_itself():
    patient, wary, prepared = closed("b"), closed("b", wary=True), 2
    for follower in patient, wary:
        assert [follower.next(now, False, 1) for now in (0, prepared)] == [Prepare(), None]
    now = prepared + WARY_WAIT_S
    assert (patient.next(now, False, 1), wary.next(now, False, 1)) == (None, Propose())
    wary.signed("right", b"b")
    assert [wary.next(now, False, 1).through for _ in range(2)] == ["raft", "chain"]


def test_a_wary_spare_leaves_the_proposal_to_those_on_duty():
    spare = closed("c", on_duty=False, wary=True)
    assert [spare.next(now, False, 1) for now in (0, 1)] == [None, None]


def test_a_leader_that_works_again_costs_a_wary_follower_no_transaction():
    follower = closed("b", wary=True)
    assert [follower.next(0, False, 1) for _ in range(2)] == [Prepare(), None]
    follower.heard("a", "right", b"a")
    assert follower.next(WARY_WAIT_S, False, 1) == Verify("right")
    follower.signed("right", b"b")
    assert [follower.next(WARY_WAIT_S, False, 1) for _ in range(2)] == [Publish("right", b"b", "raft"), None]


def test_signatures_on_two_results_never_add_up():
    follower = closed("b")
    follower.heard("a", "one", b"a1")
    follower.heard("c", "another", b"c")
    assert follower.next(0, True, 0) == Verify("one")
    follower.heard("a", "another", b"a2")
    assert follower.next(0, True, 0) == Finalize("another", {"a": b"a2", "c": b"c"})


def test_a_replica_that_is_cut_off_finalizes_nothing_until_it_hears_another():
    alone = closed("a")
    for now in range(20 * PATIENCE_S):
        action = alone.next(now, True, 1)
        assert not isinstance(action, Finalize)
        if action == Propose():
            alone.signed("right", b"a")
    alone.heard("b", "right", b"b")
    assert alone.next(now, True, 1) == Finalize("right", {"a": b"a", "b": b"b"})


@settings(max_examples=300)
@given(
    st.sampled_from([3, 5]), st.sampled_from(["dead", "liar", "none"]), st.booleans(), st.randoms(use_true_random=True)
)
def test_a_right_result_is_finalized_whatever_a_minority_and_raft_do(count, fault, raft_works, random):
    names = list("abcde"[:count])
    faulty = random.sample(names, 0 if fault == "none" else count // 2)
    ballots = {
        n: Ballot(n, names, 7, PATIENCE_S, *random.choices([True, False], k=2)) for n in names if n not in faulty
    }
    closes = {name: random.random() * 3 for name in ballots}
    leader, term, in_flight = random.choice(names), 1, []
    for tick in range(10 * PATIENCE_S * (count + 2)):
        now = tick / 10
        if random.random() < 0.02:
            leader, term = random.choice(names), term + 1
        if fault == "liar" and random.random() < 0.3:
            lie = f"wrong {random.randrange(20)}"
            in_flight += [(now, to, liar, lie) for liar in faulty for to in ballots]
        for message in [m for m in in_flight if m[0] <= now]:
            in_flight.remove(message)
            ballots[message[1]].heard(message[2], message[3], b"")
        for name, ballot in ballots.items():
            if now >= closes[name]:
                ballot.closed(now)
            match ballot.next(now, name == leader, term):
                case Propose():
                    ballot.signed(f"right {name} {tick}", b"")
                case Verify(result) if result.startswith("right"):
                    ballot.signed(result, b"")
                case Verify(result):
                    ballot.refused(result, now)
                case Publish(result, _, through):
                    if through == "chain" or (raft_works and leader not in faulty and random.random() < 0.8):
                        in_flight += [(now + random.random(), to, name, result) for to in ballots]
                case Finalize(result, signatures):
                    assert result.startswith("right") and len(signatures) > count // 2
                    return
    raise AssertionError("the round was never finalized")
