"""The `fedledger` program from start to end, as a user runs it."""

import base64
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import fedledger
from fedledger.common import cid

PROGRAM = str(Path(sys.executable).with_name("fedledger"))


class Shell:
    def __init__(self, folder):
        self.folder = folder
        self.options = {"cwd": folder, "env": {**os.environ, "FEDLEDGER_RUNS": str(folder / "runs")}, "text": True}

    def start(self, *words):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return psutil.Popen([PROGRAM, *map(str, words)], start_new_session=True, **pipes, **self.options)

    def __call__(self, *words, code=0, **env):
        options = self.options | {"env": self.options["env"] | env}
        done = subprocess.run([PROGRAM, *map(str, words)], capture_output=True, timeout=180, check=False, **options)
        assert done.returncode == code, done.stderr
        assert "Traceback" not in done.stderr
        return done


def read_until(process, pattern):
    for line in process.stderr:
        if found := re.search(pattern, line):
            return found
    raise AssertionError(f"the run ended without {pattern!r}")


def assert_gone(processes):
    _, alive = psutil.wait_procs(processes, timeout=20)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


@pytest.fixture
def shell(tmp_path):
    return Shell(tmp_path)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Two default runs at once: the shell, one's JSON, and the other's text."""
    shell = Shell(tmp_path_factory.mktemp("it's a pair"))
    runs = shell.start("run", "--json"), shell.start("run")
    (first, errors), (second, more) = (run.communicate(timeout=180) for run in runs)
    assert [run.returncode for run in runs] == [0, 0], errors + more
    assert len(re.findall(r"^round +\d+/10", errors, re.MULTILINE)) == 10
    return shell, json.loads(first), second


def test_the_default_run_learns_and_pays_the_honest(pair):
    result = pair[1]
    honest, cheats = result["peers"][:4], result["peers"][4:]
    assert result["accuracy"] > 0.8 and 0 < result["round_s"] < result["first_round_done_s"] < result["total_s"]
    assert [peer["behaviour"] for peer in result["peers"]] == ["honest"] * 4 + ["noise", "flip-labels"]
    assert all(p["status"] == "active" and not p["slashed"] and 3.95 < p["epsilon"] <= 4 for p in honest)
    assert max(peer["earned"] for peer in cheats) < min(peer["earned"] for peer in honest)
    assert [each["round"] for each in result["rounds"]] == list(range(1, 11))
    assert all(each["model"] and each["loss"] and each["gas"] and each["upload_bytes"] for each in result["rounds"])


def test_two_runs_of_one_plan_and_seed_share_no_folder_and_no_model(pair):
    shell, result, _ = pair
    (other,) = set((shell.folder / "runs").iterdir()) - {Path(result["home"])}
    with fedledger.open_ledger(other) as ledger:
        assert ledger.round(1).model != result["rounds"][0]["model"]


def test_the_next_commands_work_as_pasted(pair, tmp_path):
    peers, audit, _ = (
        subprocess.run(line, shell=True, check=True, capture_output=True, text=True, cwd=tmp_path).stdout
        for line in pair[2].partition("Next:\n")[2].splitlines()
    )
    assert "peer-6" in peers and "The audit passed" in audit and (tmp_path / "model.safetensors").exists()


def test_the_ledger_gives_the_runs_figures_after_it_has_ended(pair):
    shell, result, _ = pair
    peers = json.loads(shell("ledger", "peers", "--json", "--home", result["home"]).stdout)
    assert peers == [
        {key: peer[key] for key in peer.keys() - {"behaviour", "epsilon_total"}} for peer in result["peers"]
    ]


def test_the_audit_passes_with_other_processor_kernels(pair):
    kernels = {"ATEN_CPU_CAPABILITY": "default", "MKL_CBWR": "COMPATIBLE", "OMP_NUM_THREADS": "2"}
    assert json.loads(pair[0]("audit", "--json", **kernels).stdout)["rounds"] == 10


def test_a_finished_run_is_never_overwritten(pair):
    assert "finished run" in pair[0]("run", "--home", pair[1]["home"], code=2).stderr


def test_keys_are_private(pair):
    home = Path(pair[1]["home"])
    assert (home.stat().st_mode & 0o777, (home / "keys.json").stat().st_mode & 0o777) == (0o700, 0o600)


def test_the_audit_of_a_moved_run_names_a_stored_update_that_was_changed(pair, tmp_path):
    home = shutil.copytree(pair[1]["home"], tmp_path / "copy")
    with fedledger.open_ledger(home) as ledger:
        entry = ledger.round(3).peers[0]
    name = base64.b32encode(cid.to_bytes(entry.update)[2:]).decode().rstrip("=")
    (block,) = home.glob(f"ipfs/blocks/*/{name}.data")
    block.write_bytes(block.read_bytes()[::-1])
    assert f"round 3: the stored update of {entry.address}" in pair[0]("audit", "--home", home, code=1).stderr


def test_a_bad_plan_exits_2_before_anything_starts(shell):
    done = shell("run", "--set", "privacy.epsilom=2", "--set", "training.rounds=0", code=2)
    assert len(done.stderr.splitlines()) == 2 and not done.stdout and not list(shell.folder.iterdir())
    assert "no run yet" in shell("ledger", "peers", code=2).stderr


def test_a_folder_with_other_files_is_left_alone(shell):
    (shell.folder / "notes.txt").write_text("mine")
    assert "holds other files" in shell("run", "--home", ".", code=2).stderr
    assert [path.name for path in shell.folder.iterdir()] == ["notes.txt"]


def test_a_run_outlasts_ctrl_c_and_kills_and_leaves_no_child(shell):
    words = "run", "--json", "--set", "training.rounds=40"
    run = shell.start(*words)
    read_until(run, "round +2/")
    children = run.children(recursive=True)
    os.killpg(run.pid, signal.SIGINT)
    errors = run.communicate(timeout=60)[1]
    assert run.returncode == 130 and "resumes" in errors and "Traceback" not in errors
    assert_gone(children)
    (home,) = (shell.folder / "runs").iterdir()
    assert "training.rounds = 40" in shell("run", "--home", home, "--set", "training.rounds=5", code=2).stderr

    run = shell.start(*words)
    read_until(run, r"round +\d+/")
    children = run.children(recursive=True)
    run.kill()
    assert len(children) >= 6
    assert_gone(children)

    run = shell.start(*words)
    read_until(run, r"round +\d+/")
    with fedledger.open_ledger(home) as ledger:
        assert len(ledger.rounds()) >= 4
    for name in "peers-1", "aggregator-1":
        os.kill(int((home / f"logs/{name}.log").read_text().splitlines()[-1].split()[2]), signal.SIGKILL)
        read_until(run, f"{name} died")
    result = json.loads(run.communicate(timeout=120)[0])
    assert result["home"] == str(home) and len(result["rounds"]) == 40
    assert all(3.95 < peer["epsilon"] <= 4 for peer in result["peers"][:4])
    assert "40 rounds" in shell("audit").stdout


def test_a_silent_peer_is_named_and_costs_one_deadline(shell):
    (shell.folder / "plan.toml").write_text("local.behaviours.silent = 1\nround.deadline_s = 3\ntraining.rounds = 3")
    done = shell("run", "plan.toml", "--json")
    assert "round 1: waiting for 1 of 5 peers (peer-5)" in done.stderr
    assert not re.search(r"round [23]: waiting.*peer-5", done.stderr)
    assert [each["updates"] for each in json.loads(done.stdout)["rounds"]] == [4, 4, 4]


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ("local.peers=1 local.behaviours={silent=1} round.min_peers=2 round.deadline_s=1", "too few peers: 1 answered"),
        ("local.ceiling=1", "past its ceiling of 1"),
        ("local.behaviours={} training.lr=1e38", "too few usable updates"),
    ],
    ids=["peers", "budget", "updates"],
)
def test_a_run_that_cannot_go_on_ends_with_its_reason(shell, overrides, reason):
    done = shell("run", "--json", *(f"--set={override}" for override in overrides.split()), code=1)
    assert reason in done.stderr and reason in json.loads(done.stdout)["stopped"]
