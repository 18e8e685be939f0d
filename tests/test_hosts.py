"""A federation of separate members, each with its own folder and process, behind the gateway."""

import json

import numpy as np
import pytest
from sklearn.datasets import load_digits

from fedledger import BadInput, FedledgerError
from fedledger.common.access import Access
from fedledger.hosts.member import Member, Rewritten, Seen, Unknown, ask
from fedledger.hosts.messages import Claim, Invite
from fedledger.ledger.wallet import new_key, sign_text
from fedledger.plan import WEI
from fedledger.privacy.budget import BudgetSpent
from support.deployment import AGGREGATORS, Deployment

PLAN = "--set=training.rounds=200", "--set=pay.leave_delay_s=0", "--set=round.deadline_s=60"


@pytest.fixture(scope="module")
def d(tmp_path_factory):
    """One federation, which the tests below take through its life in order."""
    folder = tmp_path_factory.mktemp("hosts")
    digits = load_digits()
    np.savez(folder / "own.npz", x=digits.images[:300], y=digits.target[:300])
    with pytest.MonkeyPatch.context() as patch, Deployment(folder, *PLAN) as deployment:
        patch.setattr("fedledger.privacy.budget.user_data_path", lambda _: folder / "data")
        deployment.populate(2)
        yield deployment


def more_rounds(d, count=2):
    target = d.wait(lambda status: True)["finalized"] + count
    return d.wait(lambda status: status["finalized"] >= target)


def test_joining_shows_the_privacy_and_refuses_a_plan_past_the_ceiling(d):
    with pytest.raises(BudgetSpent, match="ceiling of 3"):
        d.add("Hôpital Nord", "peer", "--data", d.folder / "own.npz", "--ceiling", 3)
    joined = d.add("Hôpital Nord", "peer", "--data", d.folder / "own.npz")
    assert (joined["records"], joined["spent"], joined["ceiling"]) == (300, 0, 8)
    assert joined["asked"] == joined["after"] == pytest.approx(4, abs=0.02) == joined["left"]


def test_an_invite_works_once_and_joining_again_is_harmless(d):
    invite = d.folder / "peer-1.invite"
    assert d("peer-1", "join", invite, "--shard", "1/4")["address"] == Member(d.folder / "peer-1").address
    with pytest.raises(Unknown, match="only once"):
        d("thief", "join", invite, "--shard", "1/4")
    with pytest.raises(BadInput, match="has joined already"):
        d("owner", "invite", "PEER-1", "--role", "auditor", "--out", d.folder / "again")


def test_an_aggregator_cannot_join_at_a_wrong_place_or_move_in_silence(d):
    invite = d.folder / "agg-1.invite"
    with pytest.raises(BadInput, match="of this machine, with no port"):
        d("agg-1", "join", invite, "--host", "::1")
    with pytest.raises(BadInput, match=r"has joined with --host 127\.0\.0\.1"):
        d("agg-1", "join", invite, "--host", "localhost")


def test_an_unclaimed_invite_opens_nothing_but_the_claim(d):
    d("owner", "invite", "late", "--role", "auditor", "--out", d.folder / "late.invite")
    invite = Invite.decode((d.folder / "late.invite").read_bytes())
    with pytest.raises(BadInput, match="does not answer that"):
        ask(invite.gateway, access := Access(d.folder / "owner/certificate.pem", invite.token), "welcome", None)
    proof = {"token_digest": "0" * 64, "signature": sign_text(new_key(), "0" * 64)}
    claim = Claim(address="0x" + "9".zfill(40), recipient="age1" + "q" * 58, **proof)
    with pytest.raises(BadInput, match="not signed by"):
        ask(invite.gateway, access, "claim", claim)


def test_rounds_run_once_the_owner_starts_and_status_says_who_is_up(d):
    d.wait(lambda status: "3 of 3 admitted peers staked" in status["summary"])
    d("owner", "start")
    more_rounds(d)
    status = d.wait(lambda status: status["leader"] in AGGREGATORS)
    assert [member["name"] for member in status["members"] if not member["up"]] == ["late"]
    assert {peer["name"] for peer in d("peer-1", "ledger", "peers")} == {"peer-1", "peer-2", "Hôpital Nord"}
    assert set(d("peer-1", "ledger", "round", 1)["signer_names"]) <= set(AGGREGATORS)
    assert any(json.loads(line)["message"].endswith(" leads") for line in d.log("owner").splitlines())


def test_keys_stay_with_their_holders_and_a_peer_gets_no_reader_key(d):
    reader = json.loads((d.folder / "owner/vault.json").read_text())["reader_keys"][0]
    files = {path: path.read_bytes() for path in d.folder.rglob("*") if path.is_file() and "ipfs" not in path.parts}
    for name in "owner", "agg-1", "peer-1":
        own = d.folder / name / "member.json"
        assert [path for path, data in files.items() if Member(own.parent).identity.key.encode() in data] == [own]
        assert own.stat().st_mode & 0o777 == 0o600
    assert [path.name for path, data in files.items() if reader.encode() in data] == ["vault.json"]
    with pytest.raises(FedledgerError, match="no reader key"):
        d("peer-1", "audit")


def test_a_peer_predicts_while_the_owner_is_away_and_everyone_comes_back(d):
    d.kill("owner")
    np.savez(d.folder / "new.npz", x=load_digits().data[-200:])
    predicted = [row["prediction"] for row in d("peer-1", "predict", d.folder / "new.npz")]
    assert np.mean(predicted == load_digits().target[-200:]) > 0.3
    card = d("peer-1", "export", d.folder / "kept.safetensors")
    assert [peer["name"] for peer in card["contributors"] if peer["epsilon_total"]] == ["peer-1"]
    assert d("peer-1", "personalise")["round"] == card["round"]
    assert len(d("peer-1", "predict", d.folder / "new.npz", "--personal")) == 200
    d.run("owner")
    more_rounds(d)


def test_a_replica_is_replaced_by_the_owner_with_a_quorum_and_loses_the_reader_key(d):
    old_keys = Member(d.folder / "agg-3").secrets().reader_keys
    d.add("agg-4", "aggregator")
    d("agg-1", "approve", "agg-3", "agg-4")
    with pytest.raises(FedledgerError, match="a majority of the aggregators"):
        d("owner", "replace", "agg-3", "agg-4")
    d("agg-2", "approve", "agg-3", "agg-4")
    d("owner", "replace", "agg-3", "agg-4")
    assert d.nodes["agg-3"].wait(120) == 0
    d.kill("agg-1")
    last = more_rounds(d)["finalized"]
    assert sorted(d("owner", "ledger", "round", last)["signer_names"]) == ["agg-2", "agg-4"]
    first, second = Member(d.folder / "agg-4").secrets().reader_keys.split()
    assert first == old_keys != second
    with pytest.raises(FedledgerError, match="no reader key"):
        Member(d.folder / "agg-3").secrets()


def test_money_comes_back_to_the_wei_after_leaving_and_closing(d):
    d("owner", "fund", "5")
    d("peer-2", "leave")
    more_rounds(d)
    assert "withdrew stake of 1 " in d("peer-2", "withdraw")["result"]
    d("owner", "reinstate", "peer-2")
    assert "has staked" in d("peer-2", "rejoin")["result"]
    assert "has been paid" in d("owner", "close")["result"]
    assert d.wait(lambda status: status["phase"] == "ended")["summary"].endswith("closed by the owner")
    assert d.nodes["peer-1"].wait(120) == 0
    for name in "owner", "peer-1", "peer-2", "Hôpital Nord":
        d(name, "withdraw")

    def total(name, *kinds):
        return sum(item["amount_wei"] for item in d(name, "statement") if item["kind"] in kinds)

    assert total("peer-1", "earned") == total("peer-1", "withdrew pay") > 0
    assert total("owner", "funded", "staked") == total("owner", "withdrew pay", "withdrew stake") == 79 * WEI
    assert Member(d.folder / "owner").contract().snapshot()[1] == 0


def test_an_auditor_who_joins_last_checks_the_rounds_under_both_reader_keys(d):
    d.add("auditor", "auditor")
    audit = d("auditor", "audit")
    assert audit["ok"] and audit["rounds"] == d("auditor", "status")["finalized"] and not audit["notes"]


def test_a_revoked_member_is_a_stranger_and_an_aggregator_in_office_cannot_be_revoked(d):
    d("owner", "revoke", "auditor")
    with pytest.raises(Unknown):
        d("auditor", "audit")
    with pytest.raises(BadInput, match="in office"):
        d("owner", "revoke", "agg-2")


def test_a_member_stops_if_a_round_that_it_saw_is_gone(d):
    member = Member(d.folder / "peer-1")
    member.save("seen.json", Seen(round=2, result="another"))
    with pytest.raises(Rewritten, match="history was rewritten: this member saw round 2"):
        d("peer-1", "ledger", "peers")
    d.run("peer-1")
    assert d.nodes["peer-1"].wait(120) == 1 and "history was rewritten" in d.log("peer-1").splitlines()[-1]
