import math
from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from fedledger import FedledgerError
from fedledger.learning.codecs.coder import Coder
from fedledger.learning.tasks import load_task
from fedledger.learning.weights import Network, parse
from fedledger.node.federation import terms_of
from fedledger.node.peer import Peer, attend, local_peers
from fedledger.node.trainer import cost_of
from fedledger.node.updates import UpdateHeader, examine
from fedledger.privacy.budget import Budget, BudgetSpent
from fedledger.storage.sealing import unseal


def submit(w, budget, index=0, bid=0.0):
    current = w.current
    Peer(w.federation, w.keys.peers[index], w.records[0], budget, bid).answer(current)
    return w.current.submissions[w.peers[index].address]


def opened(w, cid):
    return parse(unseal(w.blobs.get(cid, 10**6), w.keys.reader))


def decoded(w, cid):
    return Coder(w.plan, w.federation.network).decode(opened(w, cid)[1])


def test_one_seed_and_one_data_set_give_different_updates(world, tmp_path):
    w, changes = world("privacy.mode=record"), []
    for index in 0, 1:
        torch.manual_seed(0)
        changes.append(decoded(w, submit(w, Budget(tmp_path / f"{index}"), index)))
    assert (changes[0] != changes[1]).float().mean() > 0.99


def test_an_update_holds_only_the_weights_and_public_facts(world, tmp_path):
    w = world("privacy.mode=record")
    header, tensors = opened(w, submit(w, Budget(tmp_path / "budget")))
    assert set(tensors) == {"whole"}
    assert set(dict(UpdateHeader.decode(header.encode()))) == {
        *("format", "chain", "contract", "round", "base", "sender", "records", "bid")
    }


def test_a_peer_that_dies_before_its_transaction_sends_the_same_bytes_at_no_new_cost(world, tmp_path, monkeypatch):
    w, tried = world("privacy.mode=record"), []
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(w.contract, "submit", lambda _, number, cid, spent: tried.append((cid, spent)) or 1 / 0)
        submit(w, Budget(tmp_path / "budget"))
    assert (submit(w, Budget(tmp_path / "budget")), Budget(tmp_path / "budget").spent(1e-5)) == tried[0]
    assert w.ledger().peers()[0].epsilon == pytest.approx(tried[0][1], abs=1e-6)


def test_the_budget_outlives_a_federation_and_refuses_one_too_many(world, tmp_path):
    plan = "privacy.mode=record", "privacy.epsilon=6", "training.rounds=1"
    submit(world(*plan), Budget(tmp_path / "budget"))
    with pytest.raises(BudgetSpent, match="ceiling of 8"):
        submit(world(*plan), Budget(tmp_path / "budget"))


def test_a_round_that_is_served_again_with_another_base_cannot_pass_the_plans_epsilon(world, tmp_path, monkeypatch):
    w, budget = world("privacy.mode=record", "training.rounds=2"), Budget(tmp_path / "budget")
    monkeypatch.setattr(w.contract, "submit", lambda *_: None)
    base = w.federation.weights(w.current.base)
    monkeypatch.setattr(w.federation, "weights", lambda _: base)
    peer = Peer(w.federation, w.keys.peers[0], w.records[0], budget)
    with pytest.raises(BudgetSpent, match="past 4"):
        for other in "abc":
            peer.answer(replace(w.current, base=other))
    assert 3.9 < budget.spent(1e-5) <= 4


def test_a_peer_that_left_does_not_stake_again_because_the_owner_says_so(world, tmp_path):
    w = world("privacy.mode=record")
    w.contract.send(w.peers[0], "leave")
    w.contract.send(w.owner, "reinstate", w.peers[0].address)
    assert w.history.members[w.peers[0].address].status == "admitted"
    assert not Peer(w.federation, w.keys.peers[0], w.records[0], Budget(tmp_path / "budget")).is_unexpected


def test_a_contract_with_more_rounds_than_the_plan_is_refused(world, monkeypatch):
    monkeypatch.setattr("fedledger.node.owner.terms_of", lambda plan: terms_of(plan)._replace(rounds=50))
    with pytest.raises(FedledgerError, match="terms are not those of the published plan"):
        world()


def test_a_plan_without_privacy_needs_a_peer_without_a_ceiling(world, tmp_path):
    w = world()
    with pytest.raises(BudgetSpent):
        submit(w, Budget(tmp_path / "budget"))
    submit(w, Budget(tmp_path / "budget", math.inf))
    assert w.ledger().peers()[0].epsilon is None


def hosted(w, budget_of=lambda *_: None, seed=0, folder=None):
    keys = dict(enumerate(w.keys.peers))
    return local_peers(w.federation, w.plan, load_task(w.plan, 0), keys, budget_of, seed, folder)


def play(w, peers):
    """One round, which must close with no deadline."""
    current = w.current
    for peer in peers:
        assert peer.step() and w.history and not peer.step()
    assert current.closed
    w.finish_round()
    w.contract.refresh(w.federation.history)
    return [decoded(w, cid) for cid in current.submissions.values()]


def test_a_bid_reaches_the_report_and_a_negative_one_makes_the_update_unreadable(world, tmp_path):
    w = world()
    submit(w, Budget(tmp_path / "budget", math.inf), bid=0.25)
    w.submit(1, w.update(1, bid=-1.0))
    lines = w.finish_round()
    assert (lines[w.peers[0].address].bid, lines[w.peers[1].address].verdict) == (0.25, "unreadable")
    with pytest.raises(FedledgerError, match="the bid is nan"):
        submit(w, Budget(tmp_path / "budget", math.inf), bid=math.nan)


def test_seeded_peers_repeat_whatever_their_order_and_addresses(world):
    plan = "privacy.mode=record", "local.peers=2", "local.behaviours={alie=2}"
    one, other = world(*plan), world(*plan)
    assert torch.equal(torch.stack(play(one, hosted(one))), torch.stack(play(other, hosted(other)[::-1])[::-1]))


def test_peers_that_all_sit_out_end_the_federation_with_no_deadline_and_no_privacy_spent(world, tmp_path):
    w = world("privacy.mode=record", "local.peers=0", "local.behaviours={late=3}")
    peers = hosted(w, lambda place, _: Budget(tmp_path / f"{place}"), seed=None)
    assert [play(w, peers) for _ in range(3)] == [[]] * 3
    assert w.history.ended == "too few usable updates" and w.audit().ok
    assert Budget(tmp_path / "0").spent(1e-5) == 0


def test_every_training_is_booked_on_the_data_set_that_it_reads(world, tmp_path):
    w = world("privacy.mode=record", "training.rounds=1", "local.peers=1", "local.behaviours={copy=2, alie=2}")
    peers = hosted(w, lambda place, _: Budget(tmp_path / f"{place}", math.inf), seed=None)
    _, copy, other, *_ = play(w, peers)
    assert not torch.equal(copy, other)
    each = cost_of(w.plan, peers[0].player.records)
    expected = {
        name: replace(each, steps=times * each.steps).epsilon for name, times in {"0": 1, "1": 2, "3": 8}.items()
    }
    assert {name: Budget(tmp_path / name).spent(1e-5) for name in expected} == pytest.approx(expected)


def test_a_restart_keeps_a_behaviours_memory_and_its_past(world, tmp_path):
    w = world("local.behaviours={replay-own=1}", "local.round_cost=0.5")
    first = play(w, hosted(w, folder=tmp_path))
    second = play(w, hosted(w, folder=tmp_path))
    assert torch.equal(first[-1], second[-1]) and not torch.equal(first[0], second[0])
    peer = hosted(w)[0]
    earned = w.history.members[peer.address].earned_wei / 1e18
    assert earned > 0 and sum(past.profit for past in peer.past()) == pytest.approx(earned - 2 * 0.50004)
    assert [past.cost for past in hosted(w, folder=tmp_path)[-1].past()] == [0.5, 0]  # It trained only once.


def test_peers_in_one_process_read_each_report_once(world, monkeypatch):
    w = world()
    play(w, peers := hosted(w))
    play(w, peers)
    monkeypatch.setattr(w.blobs, "get", get := Mock(wraps=w.blobs.get))
    assert [len(peer.past()) for peer in peers] == [2] * 4
    assert [call.args[0] for call in get.mock_calls] == [done.result.report for done in w.history.finalized]


def test_peers_know_their_past_after_the_history_has_forgotten_it(world):
    w = world()
    play(w, peers := hosted(w))
    play(w, peers)
    expected = [peer.past() for peer in hosted(w)]
    peers[0].public.note()
    w.history.forget(2)
    assert [peer.past() for peer in peers] == expected and any(past.pay for past in expected[0])


def test_a_round_fetches_one_model_for_all_and_nothing_for_peers_that_sit_out(world, monkeypatch):
    for w, models in (world(), 1), (world("local.peers=0", "local.behaviours={late=3}"), 0):
        monkeypatch.setattr(w.blobs, "get", get := Mock(wraps=w.blobs.get))
        base = w.current.base
        assert all(peer.step() for peer in hosted(w))
        assert [call.args[0] for call in get.mock_calls] == [base] * models


def test_a_round_asks_each_peer_twice_however_many_events_it_brings(monkeypatch):
    monkeypatch.setattr("fedledger.node.peer.LOOK_S", math.inf)
    history, events = Mock(ended=None, rounds=[1], finalized=[], current=Mock(closed=False)), iter(range(200))
    watch = Mock(racing=nullcontext, wait=lambda _: next(events, None) is None and setattr(history, "ended", ""))
    peers = [Mock(step=Mock(side_effect=[True, False])) for _ in range(100)]
    attend(Mock(history=history), watch, peers)
    assert {peer.step.call_count for peer in peers} == {2}


def test_running_statistics_may_change_far_more_than_weights(world):
    w = world()
    w.federation.network = Network(torch.nn.BatchNorm1d(1))
    changes = [[0.1, 0.1, 5e4, 1e9], [5e4, 0.1, 0, 0], [0.1, 0.1, 0, math.nan]]
    for index, change in enumerate(changes):
        w.submit(index, w.update(index, torch.tensor(change)))
    verdicts = [examine(w.federation, w.current, peer.address, w.keys.reader, 10).verdict for peer in w.peers[:3]]
    assert verdicts == ["usable", "non-finite", "non-finite"]
