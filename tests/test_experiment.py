"""Experiments from start to end, on the real Anvil."""

import base64
import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import Mock
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import psutil
import pytest

from fedledger import BadInput, open_ledger, run_experiment
from fedledger.experiments import run as runner
from fedledger.experiments.cell import seeded_keys
from fedledger.experiments.workers import perform
from fedledger.network import founding, programs
from fedledger.network import run as network
from fedledger.network.home import Home

PROGRAM = str(Path(sys.executable).with_name("fedledger"))
SMALL = '[training]\nrounds = 2\n[privacy]\nmode = "off"\n[local]\npeers = 3\nrecords = 200\n'
OWN = """
import os, pathlib, random, time
from fedledger.plugins import Behaviour

calls = []

class Moody(Behaviour):
    def act(self, turn):
        calls.append(random.random())
        return turn.train(turn.records) * (sum(calls) % 1)

class Raises(Behaviour):
    def act(self, turn):
        return 1 / 0

class Dies(Behaviour):
    def act(self, turn):
        os._exit(7)

class Waits(Behaviour):
    def act(self, turn):
        if not (flag := pathlib.Path("waiting")).exists():
            flag.touch()
            time.sleep(600)
        return turn.train(turn.records)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDLEDGER_ANVIL", str(programs.anvil()))
    monkeypatch.setattr(runner, "user_cache_path", lambda _: tmp_path / "cache")
    monkeypatch.chdir(tmp_path)
    Path("own.py").write_text(OWN)
    return tmp_path


@pytest.fixture
def experiment(folder, monkeypatch):
    """Runs the jobs in this process, which saves a worker's imports. `jobs` names those of the last call."""

    def workers(jobs):
        experiment.jobs += [job.function for job in jobs.values()]
        return ((name, json_or_failure(perform(job))) for name, job in jobs.items())

    def json_or_failure(result):
        return json.loads(json.dumps(result)) if isinstance(result, dict) else result

    def experiment(text, *overrides, out="out"):
        experiment.jobs = []
        Path("sweep.toml").write_text(text)
        results = run_experiment("sweep.toml", out, overrides=overrides, progress=False)
        assert list(results.failures["cause"]) == []
        return results

    monkeypatch.setattr(runner, "local_workers", lambda _: nullcontext(workers))
    return experiment


def test_scores_and_pay_are_those_of_the_full_network(experiment, folder, monkeypatch):
    behaviours = "{ noise = 1, flip-labels = 1, late = 1 }"
    results = experiment(f"[training]\nrounds = 3\n[local]\npeers = 3\nseed = 5\nbehaviours = {behaviours}")
    plan, home = results.sweep.runs[0].plan, Home(folder / "home")
    monkeypatch.setattr(founding, "Keys", lambda raft, **_: seeded_keys(plan).model_copy(update={"raft": raft}))
    full = network.run(home, plan, Mock(), time.perf_counter(), seed=5)

    fields = ["address", "behaviour", "status", "records", "score", "earned", "slashed", "epsilon"]
    assert results.peers[fields].values.tolist() == [[getattr(peer, name) for name in fields] for peer in full.peers]
    assert results.runs.loc[0, "test_accuracy"] == pytest.approx(full.accuracy, abs=1e-4)
    assert results.peers["earned"].sum() > 1
    with open_ledger(home.path) as ledger:
        entries = [entry for peer in full.peers for entry in ledger.peer(peer.name).rounds if entry.update]
    ours = results.peer_rounds.dropna(subset="verdict")[["round", "name", "evidence", "weight", "score", "pay"]]
    assert ours.values.tolist() == [[e.round, e.name, e.evidence, e.weight, e.score, e.paid] for e in entries]


def test_a_run_repeats_exactly_whatever_ran_before_and_its_books_add_up(experiment):
    text = "[training]\nrounds = 2\n[local]\npeers = 2\nround_cost = 0.25\ngas_price_gwei = 1000\n"
    text += "behaviours = { 'own.py:Moody' = 1, silent = 1 }"
    both, one = experiment(text, "sweep.seeds=[0, 1]"), experiment(text, "sweep.seeds=[1]", out="again")
    for name in "rounds", "peers", "peer_rounds":
        assert getattr(both, name).query("seed == 1").reset_index(drop=True).equals(getattr(one, name))
    up, down = (one.rounds[name] / one.rounds["updates"] for name in ("upload_bytes", "download_bytes"))
    assert (down > 4 * 650).all() and (up - down).between(200, 600).all()
    assert one.runs["upload_bytes"].item() == one.rounds["upload_bytes"].sum()
    assert both.peers["score"][0] != one.peers["score"][0]
    peers = one.peers.set_index("name")
    assert list(peers["cost"]) == [0.5, 0.5, 0.5, 0] and (peers["gas"] > 60_000).all()
    assert list(peers["profit"]) == pytest.approx(list(peers["earned"] - peers["cost"] - peers["gas"] / 1e6))
    assert one.peer_rounds["pay"].sum() == pytest.approx(one.runs["paid"][0])


def test_a_federation_that_ends_early_is_a_result(experiment):
    results = experiment(SMALL, "local.peers=1", "local.behaviours={ silent = 1 }", "round.min_peers=2")
    assert results.runs[["rounds", "stopped"]].values.tolist() == [[0, "too few peers: 1 answered in round 1"]]
    assert "ended before their last round" in Path("out/report.html").read_text()


def test_a_pool_that_runs_out_is_told_of_and_one_that_is_shared_out_is_not(experiment):
    cases = 'cases.short.pay.pool = 1\ncases.shared.pay = { pool = 1, payout = "fixed-pot" }'
    results = experiment(f"[sweep]\n{cases}\n{SMALL}")
    assert list(results.runs["paid"]) == pytest.approx([1, 1], abs=1e-6)
    assert results.warnings == ["In 1 of 2 runs, the pool ran out before every score was paid. Raise pay.pool."]


def test_changed_settings_code_or_data_are_run_anew(experiment):
    rng = np.random.default_rng(0)

    def table(name):
        x = rng.normal(size=(300, 3))
        pd.DataFrame(x, columns=list("abc")).assign(y=x.sum(1) + rng.normal(size=300) / 4).to_csv(name, index=False)

    def runs(*overrides):
        task = '[task]\nname = "table"\nlabel = "y"\nvalidation = "v.csv"\n[training]\nrounds = 1\n'
        local = '[privacy]\nmode = "off"\n[local]\ndata = ["a.csv", "b.csv"]\nbehaviours = { "own.py:Moody" = 1 }'
        results = experiment(f'[sweep]\nretrain = "alone"\n{task}{local}', *overrides)
        assert "rmse_lost" in set(results.summary["measure"])
        return experiment.jobs.count("cell.play"), experiment.jobs.count("retraining.retrain")

    for name in "v.csv", "a.csv", "b.csv":
        table(name)
    assert (runs(), runs(), runs("pay.stake=2")) == ((1, 1), (0, 0), (1, 0))
    Path("own.py").write_text(OWN + "\n")
    assert runs() == (1, 0)
    table("b.csv")
    assert runs() == runs("aggregation.optimiser=adam") == (1, 1)


def test_retrainings_are_done_ahead_and_shared_by_rules_and_scorers(experiment):
    text = f'[sweep]\nretrain = "shapley"\naggregation.scorer = ["equal", "size"]\n{SMALL}label_noise = [0, 0, 1]'
    Path("sweep.toml").write_text(text)
    experiment.jobs = []
    assert runner.retrain_ahead("sweep.toml") == (8, []) and "cell.play" not in experiment.jobs
    results = experiment(text, "aggregation.rule=mean")
    assert "retraining.retrain" not in experiment.jobs
    values = list(results.peers["shapley"][:3])
    assert values[2] < 0.05 < 0.2 < min(values[:2])
    assert sum(values) == pytest.approx(results.runs["alone_accuracy"][0] - 0.1, abs=0.05)
    assert results.runs["alone_accuracy"][0] == pytest.approx(results.runs["test_accuracy"][0], abs=0.05)


def test_a_users_task_runs_with_its_own_metric(experiment):
    Path("task.py").write_text(
        "import torch, fedledger\n"
        "def draw(seed):\n"
        "    x = torch.randn(300, 4, generator=torch.Generator().manual_seed(seed))\n"
        "    return x, (x[:, 0] > 0).long()\n"
        "def make():\n"
        "    return fedledger.Task(model=lambda: torch.nn.Linear(4, 2), data=lambda site: draw(site.index),\n"
        "        validation=lambda: draw(99), metrics={'share': lambda outputs, y: y.float().mean()})\n"
    )
    runs = experiment(f'[task]\nname = "task.py:make"\n{SMALL}', "training.lr=0.5").runs
    assert runs["test_auc"][0] > 0.95 and 0.4 < runs["test_share"][0] < 0.6


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("sweep.local.records=[100, 900]", "local.records = 900"),
        ("aggregation.rule=own.py:Absent", "defines no Absent"),
    ],
)
def test_bad_data_or_code_stops_the_sweep_before_any_run(experiment, override, said):
    with pytest.raises(BadInput, match=said):
        experiment(SMALL, override)
    assert "cell.play" not in experiment.jobs


def test_a_folder_with_other_files_is_left_alone(experiment):
    with pytest.raises(BadInput, match="holds other files"):
        experiment(SMALL, out=".")


def test_users_text_stays_text(experiment):
    bad = "=1+<script>alert($x^$)</script>"
    experiment(
        f'[sweep]\ntitle = "{bad}"\nquestion = "{bad}"\ncases."{bad}" = {{}}\ncases.other.training.lr = 0.01\n{SMALL}'
    )
    for name in "runs", "rounds", "peers", "peer_rounds", "summary":
        assert pd.read_csv(f"out/{name}.csv")["case"][0] == f"'{bad}"
    page = Path("out/report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page
    links = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert links and all(link.startswith("data:image/svg+xml;base64,") for link in links)
    assert bad in "".join(ElementTree.fromstring(base64.b64decode(links[0].partition(",")[2])).itertext())


def test_an_interrupted_sweep_resumes_and_failed_cells_cost_no_others(folder):
    cases = "\n".join(
        f'cases.{name}.local.behaviours."own.py:{name}" = 1' for name in ("Moody", "Waits", "Raises", "Dies")
    )
    Path("sweep.toml").write_text(f"[sweep]\n{cases}\n{SMALL}")
    command = [PROGRAM, "experiment", "sweep.toml", "--workers", "1", "--json"]
    first = psutil.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True)
    while not Path("waiting").exists():
        assert first.poll() is None, first.stderr.read()
        time.sleep(0.1)
    family = first.children(recursive=True)
    assert "anvil" in [process.name() for process in family]
    os.killpg(first.pid, signal.SIGINT)
    assert first.wait(30) == 130 and "resumes" in first.stderr.read()
    assert [p for p in psutil.wait_procs(family, timeout=20)[1] if p.status() != psutil.STATUS_ZOMBIE] == []

    second = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert second.returncode == 1 and "1 of 4 were done before" in second.stderr
    raised, died = (failure["cause"] for failure in json.loads(second.stdout)["failures"])
    assert re.search(r"own.py, line \d+, in act: ZeroDivisionError", raised) and "died with code 7" in died
    peers = pd.read_csv("results/sweep/peers.csv")
    assert list(peers["case"]) == ["Moody"] * 4 + ["Waits"] * 4
    assert {"seed", "address", "behaviour", "records", "score", "earned", "slashed", "epsilon"} <= set(peers)
    assert "2 of 4 runs failed" in Path("results/sweep/report.html").read_text()
    settings = json.loads(Path("results/sweep/settings.json").read_text())
    assert settings["versions"]["anvil"] and settings["cells"][3]["plan"]["training"]["rounds"] == 2
