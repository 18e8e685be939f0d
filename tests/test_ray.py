"""An experiment on a Ray cluster of two nodes, in a network namespace that has loopback only."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd

from fedledger.common import code
from fedledger.experiments import cell, inputs
from fedledger.experiments.sweep import load_sweep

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
CLUSTER = """
import sys
from ray.cluster_utils import Cluster
from fedledger.cli.main import main

node = {"num_cpus": 1, "object_store_memory": 80 * 2**20, "node_ip_address": "127.0.0.1"}
cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
try:
    cluster.add_node(**node)
    sys.argv[1:] = ["experiment", "sweep.toml", "--json", "--ray", cluster.address]
    main()
finally:
    cluster.shutdown()
"""
# Ray calls outside by default. The namespace for processes ends them all with the first.
ISOLATED = (
    *("unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"),
    *("sh", "-c", 'ip link set lo up && "$@"', "isolated"),
)


def test_cells_run_on_both_nodes_and_give_what_they_give_here(tmp_path):
    (tmp_path / "sweep.toml").write_text(PLAN)
    (tmp_path / "own.py").write_text(OWN)
    plan = load_sweep(tmp_path / "sweep.toml").runs[1].plan
    named = inputs.identify(plan, code.held(), retrain=False)  # It fetches Anvil, while there is a network.
    with tempfile.TemporaryDirectory() as short:  # Ray's sockets need a short path.
        env = os.environ | {"ON_RAY": "1", "RAY_TMPDIR": short, "RAY_USAGE_STATS_ENABLED": "0"}
        command = [*ISOLATED, sys.executable, "-c", CLUSTER]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    assert len(list(tmp_path.glob("node-*"))) == 2
    there = pd.read_csv(Path(json.loads(done.stdout)["out"], "peers.csv")).query("seed == 1")
    here = pd.DataFrame(cell.play(plan, code.held(), named)["peers"])
    columns = ["address", "score", "earned", "gas"]
    assert there[columns].round(12).values.tolist() == here[columns].round(12).values.tolist()
