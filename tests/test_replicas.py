"""Three replica processes with real Raft, one of which dies, lies or stalls. Nothing starts it again."""

import time
from contextlib import closing
from functools import partial

import pytest

from fedledger.network.processes import Processes, preload, reserved_ports
from fedledger.node.aggregator import Cluster
from support import faulty


def wait_for_round(w, number):
    deadline = time.monotonic() + 90
    while len(w.history.finalized) < number:
        assert time.monotonic() < deadline, f"round {number} was not finalized"
        time.sleep(0.05)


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
    patience_s = 30 if fault.startswith("killed") else 2
    w, mark = world("training.rounds=3", f"round.patience_s={patience_s}"), tmp_path / "faulty"
    preload("fedledger.network.jobs")
    with reserved_ports(3) as ports, closing(Processes()) as processes:
        addresses = {f"127.0.0.1:{port}" for port in ports}
        for key, address in zip(w.keys.aggregators, addresses, strict=True):
            cluster = Cluster(address, sorted(addresses - {address}), w.keys.raft, tmp_path / address)
            work = partial(faulty.aggregate, w.endpoints, key, w.keys.reader, cluster, fault, mark)
            processes.start(address, work, tmp_path / f"{address}.log")
        for number in 1, 2, 3:
            w.submit_rest()
            wait_for_round(w, number)

    audit, ledger = w.audit(), w.ledger()
    assert (audit.ok, audit.rounds, audit.updates, audit.notes) == (True, 3, 12, [])
    assert [entry.verdict for entry in ledger.round(2).peers] == ["usable"] * 4
    assert mark.read_text() not in ledger.round(3).signers
    assert bool(w.history.rounds[1].votes) == (not fault.startswith("killed"))
