"""`fedledger run` and its processes, under real kills, a full disk and a damaged block."""

import base64
import json
import os
import re
import signal
import sqlite3
import time
from contextlib import closing, contextmanager
from functools import partial

import psutil
import pytest
from test_run import Shell, assert_gone, read_until

import fedledger
from fedledger.common import cid
from fedledger.common.errors import FedledgerError
from fedledger.network.forkserver import preload
from fedledger.network.home import Home
from fedledger.network.processes import MAX_DEATHS, Processes
from fedledger.network.roster import living, roster
from support import faulty
from support.faulty import until
from support.kubo import children_with

ROUNDS = 40


def child(run, word):
    (found,) = children_with(run, word)
    return found


def next_round(run):
    return int(read_until(run, r"^round +(\d+)/")[1])


@contextmanager
def started(shell, words):
    """A run that has just finished a round."""
    with shell.start(*words) as run:
        try:
            next_round(run)
            yield run
        finally:
            if run.poll() is None:
                run.kill()


def finalized(home):
    with fedledger.open_ledger(home.path) as ledger:
        return ledger.rounds()


def outlast_single_kills(run, home):
    for word, name in ("--hardfork", "Anvil"), ("daemon", "Kubo"):
        child(run, word).kill()
        read_until(run, f"starting everything again: {name} stopped with code -9")
        next_round(run)

    until(lambda: all(up for *_, up in roster(home)[0]))
    peers = next(card.pid for card in living(home) if card.role == "peer")
    os.kill(peers, signal.SIGSTOP)  # Or the run could end before a new fork server is ready.
    before, leader = {card.name: card.pid for card in living(home)}, until(lambda: roster(home)[1])
    os.kill(int(re.findall(r"(\d+) INFO started", home.log("owner").read_text())[-1]), signal.SIGKILL)
    child(run, "forkserver").kill()
    os.kill(before[leader], signal.SIGKILL)
    assert read_until(run, r"(\S+) died")[1] == leader
    until(lambda: len(living(home)) == len(before))
    assert [card.name for card in living(home) if card.pid != before[card.name]] == [leader]
    os.kill(peers, signal.SIGCONT)


def test_a_run_loses_nothing_to_kills_a_full_disk_or_a_damaged_block(tmp_path):
    shell, home = Shell(tmp_path), Home(tmp_path / "run")
    words = "run", "--json", "--home", home.path, "--set", f"training.rounds={ROUNDS}", "--set", "local.behaviours={}"
    with started(shell, words) as run:
        everything = [run, *run.children(recursive=True)]
        for process in everything:
            process.suspend()
        for process in reversed(everything):
            process.kill()
    assert_gone(everything[1:])
    assert roster(home) == ([(name, role, False) for name, role, _ in roster(home)[0]], None)
    first = finalized(home)
    assert first

    with started(shell, words) as run:
        seen, everything = next_round(run), [run, *run.children(recursive=True)]
        for process in everything:
            process.rlimit(psutil.RLIMIT_FSIZE, (4096, 4096))
        errors = run.communicate(timeout=120)[1]
    assert run.returncode == 1 and "Traceback" not in errors
    assert f"cannot write to {home.path}: File too large" in errors
    assert_gone(everything[1:])
    second = finalized(home)
    assert len(second) >= seen and second[: len(first)] == first

    name = base64.b32encode(cid.to_bytes(second[-1].model)[2:]).decode().rstrip("=")
    (block,) = home.path.glob(f"ipfs/blocks/*/{name}.data")
    block.write_bytes(block.read_bytes()[::-1])
    assert f"The bytes that IPFS holds for {second[-1].model} do not match it" in shell(*words, code=1).stderr
    block.write_bytes(block.read_bytes()[::-1])

    with started(shell, words) as run:
        outlast_single_kills(run, home)
        output, errors = run.communicate(timeout=180)
    assert run.returncode == 0 and "Traceback" not in errors, errors
    result = json.loads(output)
    assert result["rounds"][: len(second)] == [vars(each) for each in second]
    assert [(each["round"], each["updates"]) for each in result["rounds"]] == [(n + 1, 4) for n in range(ROUNDS)]
    assert all(3.95 < peer["epsilon"] <= 4 for peer in result["peers"])
    assert f"{ROUNDS} rounds" in shell("audit", "--home", home.path).stdout


def test_a_program_that_keeps_dying_ends_the_run_with_its_last_words(tmp_path):
    program = tmp_path / "anvil"
    program.write_text("#!/bin/sh\necho out of coal\nexit 3\n")
    program.chmod(0o700)
    errors = Shell(tmp_path)("run", code=1, FEDLEDGER_ANVIL=str(program)).stderr
    assert errors.count("starting everything again") == MAX_DEATHS - 1
    assert "error: Anvil stopped with code 3" in errors and "out of coal" in errors


def test_a_job_that_keeps_dying_is_given_up(tmp_path):
    preload("fedledger.network.jobs")
    restarts = []
    with closing(Processes()) as processes, pytest.raises(FedledgerError, match="doomed keeps dying, with code -9"):
        processes.start("doomed", faulty.die, tmp_path / "log")
        while len(restarts) < MAX_DEATHS:
            restarts += processes.check()
            time.sleep(0.01)
    assert restarts == ["doomed"] * (MAX_DEATHS - 1)


def test_a_job_may_start_workers_as_a_script_would(tmp_path):
    preload("fedledger.network.jobs")
    with closing(Processes()) as processes:
        processes.start("loader", partial(faulty.load_with_a_worker, tmp_path / "done"), tmp_path / "log")
        assert until(lambda: list(processes.check()) or (tmp_path / "done").exists()) is True


def test_a_peer_killed_in_training_and_after_its_upload_releases_one_update_for_one_charge(world, tmp_path):
    w, diary, budget, deaths = world("privacy.mode=record"), tmp_path / "diary", tmp_path / "budget", []
    preload("fedledger.network.jobs")
    with closing(Processes()) as processes:
        processes.start(
            "peer", partial(faulty.take_part, w.endpoints, w.keys.peers[0], budget, diary), tmp_path / "log"
        )
        (sent,) = until(lambda: deaths.extend(processes.check()) or w.current.submissions.values())
    assert deaths == ["peer", "peer"]
    assert diary.read_text().splitlines() == ["training", "training", sent, sent]
    with closing(sqlite3.connect(budget)) as db:
        assert db.execute("SELECT steps, released FROM charges").fetchall() == [(w.plan.training.steps, 1)]
    assert w.finish_round()[w.peers[0].address].verdict == "usable"
