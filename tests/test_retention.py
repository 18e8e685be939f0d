import json
import subprocess
from dataclasses import replace

import pytest

from fedledger.common.cid import CHUNK_BYTES
from fedledger.network.endpoints import Endpoints
from fedledger.node.auditor import audit
from fedledger.node.documents import Report, read
from fedledger.node.retention import Retention, notice
from fedledger.storage.blobs import Blobs, Missing
from fedledger.storage.local import new_swarm_key
from support.deployment import PROGRAM
from support.faulty import until
from support.kubo import noise, running, swarm_of
from support.world import World

KEY = new_swarm_key()


@pytest.fixture
def node(tmp_path):
    with running(tmp_path, swarm_of(KEY)) as node:
        yield node


@pytest.fixture
def world(stack, node, tmp_path):
    return lambda *plan: World(replace(stack, ipfs=node.url), tmp_path, *plan)


def on_disk(node, *cids):
    """Each of these files is one block."""
    return set(cids) & set(node.ipfs("refs", "local").split())


def updates(w, *numbers):
    return {cid for number in numbers for cid in w.history.rounds[number - 1].submissions.values()}


def files_of(w, number):
    report = read(w.blobs, cid := w.history.rounds[number - 1].result.report, Report)
    return [report.model, report.workings, cid]


def sweep(w, blobs=None, **options):
    Retention(blobs or w.blobs, w.history, w.plan, **options).tick()


def test_by_default_nothing_is_deleted(world, node):
    w, unpinned = world("training.rounds=2"), node.ipfs("block", "put", data=b"cached")
    w.finish_round()
    w.finish_round()
    sweep(w)
    assert len(on_disk(node, unpinned, *updates(w, 1, 2))) == 9
    assert notice(w.plan) is None and w.audit().not_recomputed == 0


def test_old_updates_leave_the_disk_and_the_audit_recomputes_the_rest(world, node):
    w = world("round.keep_updates=2", "training.rounds=5", "aggregation.optimiser=adam")
    retention, sent = Retention(w.blobs, w.history, w.plan), []
    for number in range(1, 6):
        w.finish_round()
        sent.append(updates(w, number))
        retention.tick()
        w.history.forget(retention.noted)
        assert on_disk(node, *set().union(*sent)) == set().union(*sent[-2:])
    assert all(len(on_disk(node, *files_of(w, number))) == 3 for number in range(1, 6))
    found = w.audit()
    assert (found.ok, found.rounds, found.not_recomputed, found.updates) == (True, 5, 3, 8)
    assert "rounds 1 to 3" in notice(w.plan)

    w.blobs.unpin(lost := sent[3].pop())
    w.blobs.collect()
    assert not on_disk(node, lost) and w.audit().failed_round == 4


def test_a_peer_cannot_have_a_file_deleted_by_submitting_its_cid(world, node):
    w = world("round.keep_updates=1", "local.peers=8")
    w.finish_round()
    others = [*files_of(w, 1), w.history.charter, w.federation.charter.validation]
    for index, cid in enumerate(others):
        w.submit(index, cid)
    w.finish_round()
    again = w.submit(7, w.history.rounds[1].submissions[w.peers[7].address])
    assert w.finish_round()[w.peers[7].address].verdict == "stale"
    sweep(w)
    assert on_disk(node, *updates(w, 1, 2)) == {*others, again}
    assert w.audit().ok
    w.finish_round()
    sweep(w)
    assert on_disk(node, *updates(w, 1, 2, 3)) == set(others)


def test_a_local_replica_that_lags_does_not_keep_what_is_being_deleted(world, stack, node, monkeypatch):
    w = world("round.keep_updates=1")
    w.finish_round()
    w.finish_round()
    (replica, watch), collect = Endpoints(stack.rpc, node.url, w.contract.address).connect(), w.blobs.collect
    watch.close()
    monkeypatch.setattr(w.blobs, "collect", lambda: replica.blobs.pin(*updates(w, 1)) or collect())
    sweep(w)
    assert on_disk(node, *updates(w, 1, 2)) == updates(w, 2)


def test_an_audit_outlasts_a_sweep_of_the_round_that_it_is_about_to_check(world):
    w = world("round.keep_updates=1")
    w.finish_round()

    def go_on(done, *_):
        if not done:
            w.finish_round()
            sweep(w)

    found = audit(w.contract, w.blobs, w.keys.reader, go_on)
    assert (found.ok, found.rounds, found.not_recomputed) == (True, 1, 1)


def test_a_node_that_fetches_from_the_swarm_loses_only_old_updates(world, node, tmp_path):
    w = world("round.keep_updates=1")
    w.finish_round()
    w.finish_round()
    (tmp_path / "far").mkdir()
    with running(tmp_path / "far", swarm_of(KEY)) as far:
        until(lambda: far.connect(node))
        replica, proposed = Blobs(far.url, pinning=True), noise(CHUNK_BYTES + 1)
        for cid in *updates(w, 1, 2), (unfinalized := w.blobs.add(proposed)):
            replica.get(cid, 2 * CHUNK_BYTES, 60)
        far.blobs.block(files_of(w, 1)[0], 60)  # As a gateway does, with no pin.
        sweep(w, far.blobs, mirror=True)
        kept = {*updates(w, 2), *files_of(w, 1), *files_of(w, 2)}
        assert on_disk(far, *updates(w, 1), *kept) == kept
    with running(tmp_path / "far") as alone:
        assert alone.blobs.get(unfinalized, len(proposed)) == proposed


def test_the_owner_deletes_nothing_while_it_cannot_get_a_model(world, node, monkeypatch):
    w = world("round.keep_updates=1")
    w.finish_round()
    w.finish_round()
    w.blobs.unpin(model := files_of(w, 1)[0])
    w.blobs.collect()
    with pytest.raises(Missing):
        w.blobs.get(model, CHUNK_BYTES, 0.1)
    monkeypatch.setattr("fedledger.node.retention.MIRROR_S", 0.1)
    sweep(w, mirror=True)
    assert on_disk(node, *updates(w, 1)) == updates(w, 1)


def test_a_run_says_what_it_gives_up_and_its_audit_names_those_rounds(tmp_path):
    def fedledger(*words):
        return subprocess.run([PROGRAM, *words, "--home", tmp_path / "run"], capture_output=True, text=True, check=True)

    settings = "round.keep_updates=1", "training.rounds=3", "local.behaviours={}", "privacy.mode=off"
    run = fedledger("run", "--json", *(f"--set={setting}" for setting in settings))
    assert "cannot recompute the models and scores of rounds 1 to 2" in run.stderr
    assert len(json.loads(run.stdout)["rounds"]) == 3
    blocks = [path.read_bytes() for path in (tmp_path / "run/ipfs/blocks").rglob("*.data")]
    with running(tmp_path / "run") as node:
        reports = [json.loads(block) for block in blocks if b'"lines":' in block]
        rounds = {line["update"]: each["round"] for each in reports for line in each["lines"]}
        assert len(rounds) == 12 and [rounds[cid] for cid in on_disk(node, *rounds)] == [3] * 4
    assert "the updates of rounds 1 to 2" in fedledger("audit").stderr
