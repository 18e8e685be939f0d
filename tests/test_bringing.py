"""A user's model and data in whole federations, from a script that has no `__main__` guard."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from fedledger import BadInput
from fedledger.cli.app import app
from fedledger.learning.tasks import load_task
from fedledger.network.budgets import totals
from fedledger.network.home import Home
from fedledger.node.founder import first_network, resolve
from fedledger.planfile import load_plan
from support.deployment import Deployment

TABLE = """
task = { name = "table", label = "sick", validation = "validation.csv" }
local = { data = ["a.csv", "b.csv"], screen = "schema" }
training = { rounds = 2 }
"""
SCRIPT = """
import torch, fedledger
from nets import Net
print("started")

def made(count, seed):
    x, kind = torch.randn(count, 3, generator=torch.Generator().manual_seed(seed)), torch.arange(count) % 4
    return x, kind, x[:, 0] + 1

task = fedledger.Task(
    model=Net, data=[made(200, 1), made(300, 2)], validation=made(200, 3), test=lambda: made(200, 4),
    metrics={"bias": lambda outputs, y: (outputs.flatten() - y).mean()},
)
fedledger.run(task, home="script", training={"rounds": 3}, privacy={"mode": "off"})
fedledger.run("new/federation.toml", home="template", training={"rounds": 2})
for home in "first", "second":
    fedledger.run("table.toml", home=home)
"""
NETS = """
import torch
from torch import nn
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(3, 16).requires_grad_(False)
        self.base.weight.uniform_(-0.5, 0.5, generator=torch.Generator().manual_seed(__import__("os").getpid()))
        self.kinds, self.head = nn.Embedding(4, 1), nn.Linear(16, 1)
    def forward(self, x, kind):
        return self.head(self.base(x)) + self.kinds(kind)
"""


def fedledger(*words):
    done = CliRunner().invoke(app, [*map(str, words), "--json"], catch_exceptions=False)
    return json.loads(done.stdout)


def write_tables(folder):
    for seed, name in enumerate(["validation", "a", "b"]):
        rows = (f"{a:.3f},{b:.3f},{'yes' if a > b else 'no'}" for a, b in np.random.default_rng(seed).random((300, 2)))
        (folder / f"{name}.csv").write_text("\n".join(["dose,age,sick", *rows]))
    (folder / "table.toml").write_text(TABLE)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bringing")
    write_tables(folder)
    fedledger("new", folder / "new")
    (folder / "script.py").write_text(SCRIPT)
    (folder / "nets.py").write_text(NETS)
    done = subprocess.run([sys.executable, "script.py"], cwd=folder, capture_output=True, text=True, timeout=400)
    assert (done.returncode, done.stdout) == (0, "started\n"), done.stderr
    (folder / "progress").write_text(done.stderr)
    return folder


def result(home):
    return json.loads((home / "result.json").read_text())


def test_a_scripts_own_model_learns_on_the_owners_frozen_base_and_audits_without_the_script(folder):
    found = result(folder / "script")
    assert found["accuracy"] is None and found["measured_on"] == "test"
    assert found["metrics"]["mae"] < 0.2 and abs(found["metrics"]["bias"]) < 0.2
    assert [peer["records"] for peer in found["peers"]] == [200, 300]
    progress = (folder / "progress").read_text()
    assert "validation MAE" in progress and ", bias " in progress
    (folder / "nets.py").unlink()
    assert fedledger("audit", "--home", folder / "script")["rounds"] == 3


def test_the_template_is_short_runs_and_is_never_overwritten(folder):
    task = folder / "new" / "task.py"
    assert len(task.read_text().splitlines()) < 40
    assert result(folder / "template")["metrics"]["top2"] > 0.5
    task.write_text("mine")
    with pytest.raises(BadInput, match="overwritten"):
        fedledger("new", folder / "new")
    assert task.read_text() == "mine"


def test_a_table_says_what_it_reveals_and_its_runs_add_up(folder):
    first, second = result(folder / "first"), result(folder / "second")
    assert second["measured_on"] == "validation" and second["metrics"]["auc"] > 0.9
    progress = (folder / "progress").read_text()
    assert '"dose"' in progress and "a.csv: screening mutes 0 of 300" in progress
    assert all(3.9 < peer["epsilon_total"] <= 4 for peer in first["peers"])
    assert all(peer["epsilon"] <= 4 and 5.5 < peer["epsilon_total"] < 6.5 for peer in second["peers"])
    assert totals(Home(folder / "first")) == pytest.approx([peer["epsilon_total"] for peer in second["peers"]], 1e-4)


def test_a_table_starts_from_an_export_with_its_schema(folder):
    fedledger("export", folder / "old.safetensors", "--home", folder / "second")
    settings = ["task.start=old.safetensors", "task.test=validation.csv", "task.validation=a.csv"]
    plan = resolve(load_plan(folder / "table.toml", settings))
    network, test = first_network(plan, task := load_task(plan)), task.test()
    found = task.metrics(network.outputs(network.weights(), test.x), test.y)
    assert plan.table == Home(folder / "second").manifest.plan.table
    assert found == pytest.approx(result(folder / "second")["metrics"], 1e-4)
    with pytest.raises(BadInput, match="keeps its schema"):
        resolve(load_plan(folder / "table.toml", [*settings, "task.ignore=['age']"]))


def test_members_join_only_with_the_plans_code_and_sound_data(tmp_path):
    task = Path(fedledger("new", tmp_path / "new")["task"])
    for name, label in ("good", 9), ("bad", 10):
        np.savez(tmp_path / f"{name}.npz", x=np.ones((5, 64)), y=[label] * 5)
    (tmp_path / "other.py").write_text(task.read_text() + "\n")
    with Deployment(tmp_path, task.with_name("federation.toml")) as deployment:
        mine, invite = task.rename(tmp_path / "mine.py"), tmp_path / "invite"
        deployment.run("owner")
        for role, options, cause in [
            ("auditor", [], r"needs task\.py"),
            ("peer", ["--code", tmp_path / "other.py", "--data", tmp_path / "good.npz"], "has the hash"),
            ("peer", ["--code", mine, "--data", tmp_path / "bad.npz"], "record 0 has the label 10"),
        ]:
            deployment("owner", "invite", role, "--role", role, "--out", invite, *["--records", 9] * (role == "peer"))
            with pytest.MonkeyPatch.context() as patch, pytest.raises(BadInput, match=cause):
                patch.setattr("fedledger.common.code._allowed", {})  # As in a process of its own.
                deployment(role, "join", invite, *options)
        assert (
            deployment.add("peer", "peer", "--code", mine, "--data", tmp_path / "good.npz", run=False)["records"] == 5
        )
    assert str(tmp_path) not in (tmp_path / "peer.invite").read_text()
