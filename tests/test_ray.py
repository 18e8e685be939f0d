"""An experiment and a run on a Ray cluster of two nodes, in a network namespace that has loopback only."""

import json
import os
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pandas as pd

from fedledger.common import code
from fedledger.experiments import cell, inputs
from fedledger.experiments.sweep import load_sweep
from fedledger.network import programs

PLAN = """
[sweep]
seeds = [0, 1]
[training]
rounds = 2
[local]
peers = 2
behaviours = { "own.py:Meets" = 1 }
"""
OWN = """
import os, pathlib, time
from fedledger.plugins import Behaviour

class Meets(Behaviour):
    "Waits for a run on the other node."

    def act(self, turn):
        folder = pathlib.Path(__file__).parent
        if "ON_RAY" in os.environ:
            import ray
            (folder / f"node-{ray.get_runtime_context().get_node_id()}").touch()
        while len(list(folder.glob("node-*"))) < 2:
            time.sleep(0.1)
        return turn.train(turn.records)
"""
TASK = """
import os, pathlib, signal, sqlite3, sys, time
import torch, fedledger

folder = pathlib.Path(__file__).parent

def loss(outputs, y):
    "In a worker it notes the bookings, waits for the other node, and dies once."
    if "ray" in sys.modules and (context := sys.modules["ray"].get_runtime_context()).get_task_id():
        if not (folder / "booked").exists():
            charges = [sqlite3.connect(path).execute("SELECT count(*) FROM charges").fetchone()[0]
                       for path in folder.glob("data/fedledger/budgets/*.sqlite")]
            (folder / "booked").write_text(str(sum(charges)))
            os.kill(os.getpid(), signal.SIGKILL)
        (folder / f"node-{context.get_node_id()}").touch()
        while len(list(folder.glob("node-*"))) < 2:
            time.sleep(0.1)
    return torch.nn.functional.cross_entropy(outputs, y)

def records(seed):
    x = torch.randn(400, 4, generator=torch.Generator().manual_seed(seed))
    return x, (x[:, 0] > 0).long()

def make_task():
    model = torch.nn.Linear(4, 2)
    return fedledger.Task(model=model, data=lambda site: records(site.index), validation=records(9), loss=loss)
"""
CLUSTER = """
import sys
from ray.cluster_utils import Cluster
from fedledger.cli.main import main

node = {"num_cpus": 1, "object_store_memory": 80 * 2**20, "node_ip_address": "127.0.0.1"}
cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
try:
    cluster.add_node(**node)
    sys.argv += ["--json", "--ray", cluster.address]
    main()
finally:
    cluster.shutdown()
"""
# Ray calls outside by default. The namespace for processes ends them all with the first.
ISOLATED = (
    *("unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"),
    *("sh", "-c", 'ip link set lo up && "$@"', "isolated"),
)


def on_a_cluster(folder, *words):
    with tempfile.TemporaryDirectory() as short:  # Ray's sockets need a short path.
        env = os.environ | {"ON_RAY": "1", "RAY_TMPDIR": short, "RAY_USAGE_STATS_ENABLED": "0"}
        command = [*ISOLATED, sys.executable, "-c", CLUSTER, *words]
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    return done


def test_cells_run_on_both_nodes_and_give_what_they_give_here(tmp_path):
    (tmp_path / "sweep.toml").write_text(PLAN)
    (tmp_path / "own.py").write_text(OWN)
    plan = load_sweep(tmp_path / "sweep.toml").runs[1].plan
    named = inputs.identify(plan, code.held(), retrain=False)  # It fetches Anvil, while there is a network.
    done = on_a_cluster(tmp_path, "experiment", "sweep.toml")
    assert len(list(tmp_path.glob("node-*"))) == 2
    there = pd.read_csv(Path(json.loads(done.stdout)["out"], "peers.csv")).query("seed == 1")
    here = pd.DataFrame(cell.play(plan, code.held(), named)["peers"])
    columns = ["address", "score", "earned", "gas"]
    assert there[columns].round(12).values.tolist() == here[columns].round(12).values.tolist()


def test_peers_train_on_both_nodes_after_booking_here_and_outlast_a_killed_worker(tmp_path, monkeypatch):
    programs.anvil(), programs.kubo()
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    (tmp_path / "task.py").write_text(TASK)
    (tmp_path / "plan.toml").write_text('task.name = "task.py:make_task"\ntraining.rounds = 2\nlocal.peers = 3')
    result = json.loads(on_a_cluster(tmp_path, "run", "plan.toml", "--home", "run").stdout)
    assert [each["updates"] for each in result["rounds"]] == [3, 3] and result["accuracy"] > 0.8
    assert len(list(tmp_path.glob("node-*"))) == 2 and int((tmp_path / "booked").read_text()) >= 1
    assert all(3.9 < peer["epsilon_total"] <= 4 for peer in result["peers"])
    for path in tmp_path.glob("data/fedledger/budgets/*.sqlite"):
        with closing(sqlite3.connect(path)) as db:
            assert db.execute("SELECT released FROM charges").fetchall() == [(1,), (1,)]
