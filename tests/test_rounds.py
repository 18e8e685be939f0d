"""Rounds on a real chain and IPFS node: bad updates, lying proposals and the audit."""

import math
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch

from fedledger.common import cid
from fedledger.learning.agreement import Mismatch
from fedledger.node.updates import Finding, header_for
from fedledger.plan import WEI
from fedledger.storage.sealing import new_key, recipient_of, seal
from support import lies


def sealed_tensors(w, **tensors):
    header = header_for(w.federation, w.current, w.peers[0].address, 1).encode().decode()
    return seal(safetensors.torch.save(tensors, {"fedledger": header}), w.federation.charter.reader)


def with_one(value):
    return lambda w: w.update(0, w.change(0).index_fill(0, torch.tensor(7), value))


BAD = {
    "never stored": ("missing", lambda w: cid.cid_of(b"never stored")),
    "no CID": ("missing", lambda w: cid.from_bytes(b"\xff" * 36)),
    "huge": ("too-large", lambda w: bytes(3_000_000)),
    "empty": ("unreadable", lambda w: b""),
    "other reader": ("unreadable", lambda w: seal(b"x", recipient_of(new_key()))),
    "pickle": ("unreadable", lambda w: seal(pickle.dumps(Path("x")), w.federation.charter.reader)),
    "zero records": ("unreadable", lambda w: w.update(0, records=0)),
    "later format": ("unreadable", lambda w: w.update(0, format=2)),
    "other round": ("stale", lambda w: w.update(0, round=2)),
    "other contract": ("stale", lambda w: w.update(0, contract=w.owner.address)),
    "nan": ("non-finite", with_one(math.nan)),
    "infinity": ("non-finite", with_one(-math.inf)),
    "overflowing": ("non-finite", with_one(3e38)),
    "copied": ("copied", lambda w: w.update(1)),
    "shape": (
        "wrong-tensors",
        lambda w: sealed_tensors(w, **{"1.weight": torch.ones(64, 10), "1.bias": torch.ones(10)}),
    ),
    "integers": (
        "wrong-tensors",
        lambda w: sealed_tensors(w, **{"1.weight": torch.ones(10, 64).int(), "1.bias": torch.ones(10)}),
    ),
}


@pytest.mark.parametrize("kind", BAD)
def test_a_bad_update_is_left_out_with_its_reason_and_the_round_goes_on(world, kind):
    w, (verdict, make) = world(), BAD[kind]
    w.submit(0, make(w))
    line = w.finish_round()[w.peers[0].address]
    bad, *others = w.ledger().peers()
    assert (line.verdict, line.weight, bad.earned) == (verdict, 0, 0)
    assert (bad.slashed, bad.status) == ((1, "suspended") if verdict in ("copied", "wrong-tensors") else (0, "active"))
    assert all(peer.earned > 0 and not peer.slashed for peer in others)
    assert "was left out: " in w.ledger().peer("peer-1").rounds[0].reason
    assert w.current.number == 2 and w.audit().ok


def test_claiming_more_records_gains_no_weight(world):
    w = world("aggregation.rule=mean")
    w.submit(0, w.update(0, records=10**9))
    assert {line.weight for line in w.finish_round().values()} == {0.25}


def test_rounds_without_usable_updates_keep_the_model_and_then_end_the_federation(world):
    w = world("local.peers=2")
    for _ in range(3):
        w.submit(0, b"junk")
        w.finish_round()
    assert w.history.ended == "too few usable updates" and w.history.model(3) == w.history.model(0)
    assert w.history.refund_wei == 70 * WEI and w.audit().ok


def test_a_round_of_six_peers_stays_within_its_gas(world):
    w = world("local.peers=6")
    w.finish_round()
    w.finish_round()
    for finalized in w.history.finalized:
        receipts = w.contract.rpc.call_each("eth_getTransactionReceipt", list(finalized.transactions))
        *submissions, finalize = (int(receipt["gasUsed"], 16) for receipt in receipts)
        assert len(submissions) == 6 and max(submissions) <= 40_000
        assert w.ledger().round(finalized.number).gas == sum(submissions) + finalize <= 450_000


LIES = {
    lies.shift_score: "the score of 0x",
    lies.swap_model: "the model b",
    lies.slash_honest: "the penalty of 0x",
    lies.omit_line: "does not list the submissions",
    lies.inflate_accuracy: "wrong in its metrics",
    lies.bend_number: "an update's norm is recorded as",
    lies.poison_memory: "wrong state",
}


@pytest.mark.parametrize("lie", LIES, ids=lambda lie: lie.__name__)
def test_a_follower_refuses_a_lie_and_the_audit_names_it_if_a_quorum_signed(world, lie):
    w = world()
    w.finish_round()
    w.submit_rest()
    result, follower = lie(w.settler(), w.current), w.settler()
    follower.prepare(w.current)
    with pytest.raises(Mismatch, match=LIES[lie]):
        follower.verify(w.current, result)
    w.finalize(result)
    audit = w.audit()
    assert (audit.ok, audit.rounds, audit.failed_round) == (False, 1, 2)
    assert audit.mismatch.startswith("round 2: ") and LIES[lie] in audit.mismatch


def test_a_follower_refuses_to_call_a_file_missing_that_it_holds_and_the_audit_notes_it(world):
    w = world()
    w.submit_rest()
    result = lies.drop_update(w.settler(), w.current)
    with pytest.raises(Mismatch, match="is called missing, and is usable"):
        w.settler().verify(w.current, result)
    w.finalize(result)
    assert "was left out as missing, and can be read now" in w.audit().notes[0]


def test_the_audit_fails_a_readable_update_that_was_called_too_large(world):
    w = world()
    w.submit_rest()
    settler = w.settler()
    settler.findings[w.peers[0].address] = Finding("too-large")
    w.finalize(settler.propose(w.current))
    assert "is called too-large, and is usable" in w.audit().mismatch


def test_money_adds_up_through_a_short_pool_a_top_up_and_withdrawals(world):
    w = world("pay.pool=1", "training.rounds=2")
    w.finish_round()
    assert WEI - 4 <= sum(peer.earned_wei for peer in w.ledger().peers()) <= WEI
    assert "shared in proportion" in w.ledger().peer("peer-1").rounds[0].reason
    w.contract.send(w.peers[0], "withdraw")
    w.contract.send(w.owner, "fund", value_wei=50 * WEI)
    w.finish_round()
    assert w.history.ended == "" and w.audit().ok
    for wallet in w.owner, *w.peers:
        w.contract.send(wallet, "withdraw")
    assert w.contract.snapshot()[1] == 0 and w.audit().ok


def test_the_audit_finds_money_that_is_gone(world, stack):
    w = world()
    w.finish_round()
    stack.chain.fund([w.contract.address], 74 * WEI - 1)
    assert f"holds {74 * WEI - 1} wei" in w.audit().mismatch
