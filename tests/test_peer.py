import math
from dataclasses import replace

import pytest
import torch

from fedledger import FedledgerError
from fedledger.learning.weights import parse
from fedledger.node.federation import terms_of
from fedledger.node.peer import Peer
from fedledger.node.updates import UpdateHeader
from fedledger.privacy.budget import Budget, BudgetSpent
from fedledger.storage.sealing import unseal


def submit(w, budget, index=0):
    current = w.current
    Peer(w.federation, w.keys.peers[index], w.records[0], budget).submit(current, w.federation.weights(current.base))
    return w.current.submissions[w.peers[index].address]


def opened(w, cid):
    return parse(unseal(w.blobs.get(cid, 10**6), w.keys.reader))


def test_one_seed_and_one_data_set_give_different_updates(world, tmp_path):
    w, changes = world("privacy.mode=record"), []
    for index in 0, 1:
        torch.manual_seed(0)
        changes.append(w.federation.network.decode(opened(w, submit(w, Budget(tmp_path / f"{index}"), index))[1]))
    assert (changes[0] != changes[1]).float().mean() > 0.99


def test_an_update_holds_only_the_weights_and_public_facts(world, tmp_path):
    w = world("privacy.mode=record")
    header, tensors = opened(w, submit(w, Budget(tmp_path / "budget")))
    assert set(tensors) == {"1.weight", "1.bias"}
    assert set(dict(UpdateHeader.decode(header.encode()))) == {
        *("format", "chain", "contract", "round", "base", "sender", "records")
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
    peer, base = Peer(w.federation, w.keys.peers[0], w.records[0], budget), w.federation.weights(w.current.base)
    with pytest.raises(BudgetSpent, match="past 4"):
        for other in "abc":
            peer.submit(replace(w.current, base=other), base)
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
