import csv
import io
import json

import pytest
from typer.testing import CliRunner

import fedledger
from fedledger.cli.app import app
from fedledger.ledger.history import History
from fedledger.ledger.wallet import address_of, new_key
from fedledger.node.auditor import audit
from support.world import World

NAME = "=1+1 [red]x[/red] \x1b[2J"


@pytest.fixture(scope="module")
def w(stack, tmp_path_factory):
    w = World(stack, tmp_path_factory.mktemp("queries"))
    w.submit(3, w.update(3, -w.change(3)))
    w.finish_round()
    w.finish_round()
    w.contract.admit(w.owner, [(address_of(new_key()), 5, NAME)])
    return w


def ledger(w, *words, ipfs=True):
    where = ["--rpc", w.endpoints.rpc, "--contract", w.contract.address.lower(), *["--ipfs", w.endpoints.ipfs] * ipfs]
    return CliRunner().invoke(app, ["ledger", *words, *where], catch_exceptions=False).stdout


def test_the_events_give_what_the_contract_holds(w):
    for peer in w.ledger().peers():
        [(*_, score, _, _, unclaimed)] = w.contract.read("members", peer.address)
        assert (peer.score, peer.earned_wei) == (score / 1e9, unclaimed)
    assert w.history.pool_wei == w.contract.read("poolWei")[0]


def test_the_chain_alone_gives_scores_and_pay_and_ipfs_adds_reasons(w):
    bare, full = (json.loads(ledger(w, "peer", "peer-1", "--json", ipfs=ipfs)) for ipfs in (False, True))
    assert bare["earned"] == full["earned"] == pytest.approx(sum(entry["paid"] for entry in bare["rounds"]))
    assert bare["rounds"][0]["evidence"] is None and full["rounds"][0]["evidence"] > 0
    assert "% of the round's evidence" in full["rounds"][0]["reason"]
    assert [r["loss"] for r in json.loads(ledger(w, "rounds", "--json", ipfs=False))] == [None, None]


def test_a_suspended_peer_is_told_why(w):
    first, second = w.ledger().peer(w.peers[3].address[:12].lower()).rounds
    assert "pointed away" in first.reason and "keeps its stake" in first.reason and second.reason == "Suspended."


def test_a_round_names_its_signers_and_adds_up(w):
    detail = fedledger.connect(w.endpoints.rpc, w.contract.address, w.endpoints.ipfs).round(1)
    assert set(detail.signers) == {address_of(key) for key in w.keys.aggregators[:2]}
    assert detail.paid == pytest.approx(sum(entry.paid for entry in detail.peers))


@pytest.mark.parametrize(("words", "rows"), [("peers", 5), ("rounds", 2), ("peer peer-1", 2), ("round 1", 4)])
def test_each_query_prints_a_table_json_and_csv(w, words, rows):
    assert len(list(csv.DictReader(io.StringIO(ledger(w, *words.split(), "--csv"))))) == rows
    assert json.loads(ledger(w, *words.split(), "--json"))
    assert len(ledger(w, *words.split()).splitlines()) > rows


def test_a_name_stays_text(w):
    assert json.loads(ledger(w, "peers", "--json"))[-1]["name"] == NAME
    assert r"=1+1 [red]x[/red] \x1b[2J" in ledger(w, "peers")
    assert ledger(w, "peers", "--csv").splitlines()[-1].startswith("'=1+1")


def test_bad_questions_name_their_cause(w):
    for ask, cause in {
        lambda: w.ledger().peer("peer1"): "Did you mean 'peer-1'",
        lambda: w.ledger().peer("0x"): "fits 5 peers",
        lambda: w.ledger().round(3): "Use 1 to 2",
        lambda: fedledger.connect(w.endpoints.rpc, "0x12"): "40 hexadecimal digits",
        lambda: fedledger.connect(w.endpoints.rpc, w.owner.address): "no fedledger contract",
        lambda: fedledger.connect("localhost:1", w.owner.address): "should be a URL",
    }.items():
        with pytest.raises(fedledger.BadInput, match=cause):
            ask()


def test_the_audit_checks_a_round_before_it_reads_the_next(w, monkeypatch):
    monkeypatch.setattr("fedledger.ledger.logs.PAGE", 4)
    steps, apply = [], History.apply

    def noted(history, event):
        steps.extend([event.name] * (event.name == "Finalized"))
        apply(history, event)

    monkeypatch.setattr(History, "apply", noted)
    assert audit(w.contract, w.blobs, w.keys.reader, lambda *progress: steps.append(progress)).ok
    assert steps == [(0, 2, 0), "Finalized", (1, 2, 4), "Finalized", (2, 2, 7)]
