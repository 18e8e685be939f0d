"""Three replica processes with real Raft, which die, lie, stall or are cut off. Only the test starts one again."""

import os
import signal
from contextlib import closing, contextmanager
from functools import partial

import pytest

from fedledger.ledger.wallet import address_of
from fedledger.network.forkserver import preload
from fedledger.network.processes import Processes, reserved_ports
from fedledger.node.aggregator import Cluster
from support import faulty
from support.faulty import until


@contextmanager
def replicas(w, folder, jobs):
    preload("fedledger.network.jobs")
    with reserved_ports(3) as ports, closing(Processes()) as processes:
        addresses = {f"127.0.0.1:{port}" for port in ports}
        for job, key, address in zip(jobs, w.keys.aggregators, addresses, strict=True):
            cluster = Cluster(address, sorted(addresses - {address}), w.keys.raft, folder / address)
            processes.start(key, partial(job, w.endpoints, key, w.keys.reader, cluster), folder / f"{address}.log")
        yield processes


def wait_for_round(w, number):
    until(lambda: len(w.history.finalized) >= number)


def assert_right(w, rounds):
    audit = w.audit()
    assert (audit.ok, audit.rounds, audit.updates, audit.notes) == (True, rounds, 4 * rounds, [])


@pytest.mark.parametrize(
    "fault",
    [
        "killed before proposing",
        "killed before publishing",
        "killed before finalizing",
        "stalls",
        "shift_score",
        "swap_model",
        "drop_update",
    ],
)
def test_the_other_two_finish_the_leaders_round(world, tmp_path, fault):
    # Only a stall is found by waiting. Elsewhere patience outlasts the test, and a liar's stall in round 3 must not.
    w, mark = world("training.rounds=3", f"round.patience_s={2 if fault == 'stalls' else 300}"), tmp_path / "faulty"
    with replicas(w, tmp_path, [partial(faulty.lead, fault, mark)] * 3):
        for number in 1, 2, 3:
            w.submit_rest()
            wait_for_round(w, number)

    assert_right(w, 3)
    ledger = w.ledger()
    assert [entry.verdict for entry in ledger.round(2).peers] == ["usable"] * 4
    assert mark.read_text() not in ledger.round(3).signers
    assert bool(w.history.rounds[1].votes) == (not fault.startswith("killed"))


def test_of_two_results_that_a_leader_proposes_one_is_finalized(world, tmp_path):
    w, mark = world("training.rounds=2", "round.patience_s=300"), tmp_path / "faulty"
    with replicas(w, tmp_path, [partial(faulty.lead, "proposes two results", mark)] * 3):
        for number in 1, 2:
            w.submit_rest()
            wait_for_round(w, number)

    assert_right(w, 2)
    assert mark.read_text() in w.ledger().round(2).signers


def test_a_follower_that_lies_sends_code_and_withholds_its_signature_changes_nothing(world, tmp_path):
    w, honest = world("training.rounds=3"), partial(faulty.aggregate, tmp_path)
    with replicas(w, tmp_path, [partial(faulty.follow, tmp_path), honest, honest]) as processes:
        for number in 1, 2, 3:
            (tmp_path / "wait").touch()  # The faulty one goes first.
            w.submit_rest()
            until((tmp_path / f"done-{number}").exists)
            (tmp_path / "wait").unlink()
            wait_for_round(w, number)
        assert list(processes.check()) == []

    assert_right(w, 3)
    assert not (tmp_path / "sprung").exists()
    assert all(address_of(w.keys.aggregators[0]) not in w.ledger().round(number).signers for number in (1, 2, 3))


def test_nothing_is_finalized_without_a_quorum_and_rounds_resume_with_one(world, tmp_path):
    w = world("training.rounds=4", "round.patience_s=0.5")

    def signal_two(number):
        for key in w.keys.aggregators[:2]:
            os.kill(processes._jobs[key].process.pid, number)

    def assert_stuck(number):
        """The third replica has run out of patience and proposed twice, and that is all."""
        w.submit_rest()
        until(lambda: len(w.history.rounds[number - 1].votes) >= 2)
        assert w.current.number == number

    with replicas(w, tmp_path, [partial(faulty.aggregate, tmp_path)] * 3) as processes:
        w.submit_rest()
        wait_for_round(w, 1)

        signal_two(signal.SIGKILL)
        assert_stuck(2)
        assert len(list(processes.check())) == 2
        wait_for_round(w, 2)

        signal_two(signal.SIGSTOP)  # As in a partition, their connections stay open and carry nothing.
        assert_stuck(3)
        signal_two(signal.SIGCONT)
        wait_for_round(w, 3)

        (tmp_path / "cut").touch()  # Replicas that reach the chain and not each other still make a quorum.
        w.submit_rest()
        wait_for_round(w, 4)
        assert w.history.rounds[3].votes

    assert_right(w, 4)
