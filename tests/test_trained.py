"""Export, predict and personalise, on federations whose rounds went over a real chain and IPFS node."""

import csv
import io
import json
import math
import re
import shutil
import subprocess
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from markdown_it import MarkdownIt
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import fedledger
from fedledger.cli.app import app
from fedledger.common import code
from fedledger.learning.records import Records
from fedledger.learning.tasks import load_task
from fedledger.ledger.wallet import Wallet
from fedledger.network.founding import endow, found
from fedledger.network.home import Home
from fedledger.network.run import checked
from fedledger.node.card import LATEST, keep
from fedledger.node.federation import Federation
from fedledger.node.founder import first_network, resolve
from fedledger.node.peer import local_peers
from fedledger.node.trainer import cost_of
from fedledger.planfile import make_plan
from fedledger.privacy.budget import Budget
from fedledger.storage.blobs import Blobs
from fedledger.trained.page import page
from fedledger.trained.personal import folds
from support.world import World

ILL = "=1+1 | <b>`ill`</b>"
TASK = """
import torch
from torch import nn
import fedledger

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(4, 6).requires_grad_(False)
        self.one, self.two, self.norm, self.head = nn.Linear(6, 6), nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Linear(6, 3)
        self.two.weight = self.one.weight
        self.register_buffer("shift", torch.randn(4), persistent=False)

    def forward(self, x):
        return self.head(self.norm(self.two(self.one(self.base(x + self.shift)).tanh())))

def draw(seed):
    x = torch.randn(300, 4, generator=torch.Generator().manual_seed(seed))
    return x, x[:, :3].argmax(1)

def make_task():
    return fedledger.Task(model=Net, data=lambda site: draw(site.index), validation=lambda: draw(9))
"""


class Quiet:
    def say(self, message): ...


class Finished(World):
    """Two rounds of any plan, by real peers, in a home that has kept the last model."""

    def __init__(self, stack, folder, **tables):
        tables = {"training": {"rounds": 2}} | tables
        self.plan = plan = checked(make_plan(tables, folder / "plan.toml"), Quiet())
        self.home, self.blobs, task = Home(folder / f"home-{plan.task.label}"), Blobs(stack.ipfs), load_task(plan)
        with self.home.claim(plan):
            endow(self.home, plan, stack.chain)
            self.contract, self.owner = found(self.home, plan, task, stack.rpc, stack.ipfs)
        self.keys, self.federation = self.home.keys, Federation(self.contract, self.blobs, self.contract.history())
        self.peers = [Wallet(self.contract.rpc, key) for key in self.keys.peers]
        self.where = {"rpc": stack.rpc, "contract": self.contract.address, "ipfs": stack.ipfs}
        self.options = [word for key, value in self.where.items() for word in (f"--{key}", value)]
        peers = local_peers(self.federation, plan, task, dict(enumerate(self.keys.peers)), lambda *_: None, 0)
        for number in range(3):
            assert all(self.history and peer.step() for peer in peers)
            self.finish_round() if number else self.contract.send(self.owner, "start")
        assert len(self.history.finalized) == 2
        keep(self.home.path, self.federation)

    def outputs(self, number, x):
        return self.federation.network.outputs(self.federation.weights(self.history.model(number)), x)


def patients(count, seed, slope=1):
    draw = np.random.default_rng(seed)
    age, dose, ward = draw.normal(50, 10, count).round(1), draw.normal(2, 1, count).round(2), draw.choice(3, count)
    risk = (age - 50) / 10 + slope * (dose - 2) + (ward == 0) + draw.normal(0, 0.3, count)
    return pd.DataFrame(
        {
            "who": [f"@{seed}-{row // 2}" for row in range(count)],
            "age": age,
            "dose": np.where(np.arange(count) % 10, dose, np.nan),
            "ward": np.array(["north", "south", "```"])[ward],
            "outcome": np.where(risk > 0.5, ILL, "-1"),
            "days": (100 + 20 * risk).round(1),
        }
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    for seed, name in enumerate(["a", "b", "odd", "validation"]):
        patients(600, seed, slope=-1 if name == "odd" else 1).to_csv(folder / f"{name}.csv", index=False)
    patients(40, 9).drop(columns=["outcome", "days"]).to_csv(folder / "new.csv", index=False)
    (folder / "task.py").write_text(TASK)
    np.savez(folder / "new.npz", x=np.random.default_rng(0).normal(size=(30, 4)).astype(np.float32))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(folder / "budgets"))
        yield folder


def table_plan(label, **more):
    task = {"name": "table", "label": label, "validation": "validation.csv", "person": "who"} | more
    return {"task": task, "local": {"data": ["a.csv", "b.csv", "odd.csv"]}}


@pytest.fixture(scope="module")
def table(stack, folder):
    return Finished(stack, folder, **table_plan("outcome", ignore=["days"], positive=ILL))


@pytest.fixture(scope="module")
def regression(stack, folder):
    return Finished(stack, folder, **table_plan("days", ignore=["outcome"], model="mlp"), privacy={"mode": "off"})


@pytest.fixture(scope="module")
def own(stack, folder):
    task, local = {"name": "task.py:make_task"}, {"peers": 2, "seed": 5}
    return Finished(stack, folder, task=task, local=local, privacy={"mode": "off"})


def run(*words):
    done = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


@contextmanager
def refused(cause):
    with pytest.raises(fedledger.BadInput, match=cause):
        yield


@pytest.mark.parametrize("number", [0, 1, 2])
def test_plain_pytorch_loads_any_round_with_its_tied_weights_and_frozen_base(own, folder, tmp_path, number):
    done = fedledger.export(tmp_path / "m.safetensors", round=number, **own.where)
    exec(TASK, names := {})
    module, x = names["Net"]().eval(), torch.randn(20, 4)
    module.load_state_dict(load_file(done.file), strict=True)
    module.shift = own.federation.network.module.shift
    assert module.one.weight is module.two.weight and done.card.cid == own.history.model(number)
    torch.testing.assert_close(module(x), own.outputs(number, x))
    torch.testing.assert_close(fedledger.load_model(done.file).outputs(x), own.outputs(number, x))
    assert "No privacy." in done.card_file.read_text() and done.card.epsilon is None


def test_an_export_runs_only_the_code_that_its_user_names(own, folder, tmp_path, monkeypatch):
    file = fedledger.export(tmp_path / "m.safetensors", home=own.home.path).file
    expected = own.outputs(2, torch.from_numpy(np.load(folder / "new.npz")["x"])).argmax(1).tolist()
    for way in ["--code", folder / "task.py"], ["--home", own.home.path]:
        monkeypatch.setattr(code, "_allowed", {})
        with refused("Name your copy with --code"):
            fedledger.predict(folder / "new.npz", file)
        rows = json.loads(run("predict", folder / "new.npz", "--model", file, *way, "--json"))
        assert [row["prediction"] for row in rows] == expected


def test_the_card_is_as_of_its_round(table, tmp_path):
    first, last = (json.loads(run("export", tmp_path / f"{n}", "--round", n, *table.options, "--json")) for n in (1, 2))
    ledger = table.ledger()
    assert 0 < first["epsilon"] < last["epsilon"] == max(peer.epsilon for peer in ledger.peers()) <= 4
    assert first["validation_metrics"]["auc"] == ledger.round(1).metrics["auc"]
    assert [(peer["updates"], peer["earned"]) for peer in first["contributors"]] == [
        (1, entry.paid) for entry in ledger.round(1).peers
    ]
    text = (tmp_path / "1.md").read_text()
    assert f"Epsilon {first['epsilon']:.2f} at delta 1e-05 for each person" in text and first["cid"] in text
    assert "| Metric | Validation set |" in text


def test_a_local_runs_card_has_the_data_sets_totals_and_the_last_rounds_test_metrics(table, tmp_path):
    home, plan = shutil.copytree(table.home.path, tmp_path / "home"), table.plan
    (home / "result.json").write_text(json.dumps({"measured_on": "test", "rounds": [{}, {}], "metrics": {"auc": 0.25}}))
    cost = cost_of(plan, table.federation.task.read(plan.path("a.csv")))
    for name in "earlier", "later":
        Budget(plan.budgets[0], math.inf).release(name, "1", cost, bytes)
    Budget(plan.budgets[1], math.inf).release("plain", "1", replace(cost, mechanism=None), bytes)
    done = fedledger.export(tmp_path / "m", home=home)
    total, text = replace(cost, steps=2 * cost.steps).epsilon, done.card_file.read_text()
    assert total > 5 and f"| 4.00 | {total:.2f} |" in text and "| 4.00 | no bound |" in text
    assert re.search(r"\| `auc` \| [\d.]+ \| 0.25 \|", text) and "| Validation set | Test set |" in text


def test_users_text_stays_text_in_the_card(table):
    model = fedledger.load_model(home=table.home.path)
    name = "x` | <img src=x> [a](b)\n# `` \\| \x1b[2J"
    peers = [peer.model_copy(update={"name": name}) for peer in model.card.contributors]
    text = page(replace(model, card=model.card.model_copy(update={"contributors": peers})), f"```\n{name}")
    render = MarkdownIt("commonmark").enable("table").render
    assert re.findall(r"<\w+", render(text)) == re.findall(r"<\w+", render(page(model, "m")))
    assert "&lt;img src=x&gt;" in render(text) and "<b>" not in render(text) and "\x1b" not in text


@pytest.mark.parametrize("kind", ["table", "regression"])
def test_the_cards_plain_pytorch_gives_what_predict_gives(request, folder, tmp_path, monkeypatch, kind):
    done = fedledger.export(tmp_path / "it's.safetensors", home=request.getfixturevalue(kind).home.path)
    blocks = [token for token in MarkdownIt().parse(done.card_file.read_text()) if token.info == "python"]
    monkeypatch.chdir(tmp_path)
    exec(blocks[0].content, names := {})
    rows = pd.read_csv(folder / "new.csv")
    rows.loc[0, "ward"], rows.loc[1, "age"] = "unheard of", 1000
    rows.to_csv("rows.csv", index=False)
    ours = fedledger.predict("rows.csv", done.file)
    wanted = [f"probability_{name}" for name in names["classes"]] if kind == "table" else "prediction"
    np.testing.assert_allclose(names["predict"](rows.to_dict("records")), ours[wanted], rtol=1e-4)
    assert "fedledger" not in blocks[0].content and np.ptp(ours[wanted].to_numpy(), axis=0).min() > 0.3


@pytest.mark.parametrize("kind", ["table", "own"])
def test_a_new_federation_starts_from_an_earlier_round(request, folder, tmp_path, kind):
    old = request.getfixturevalue(kind)
    file = str(fedledger.export(tmp_path / "m.safetensors", round=1, **old.where).file)
    tables = table_plan("outcome", start=file, validation="b.csv")
    if kind == "own":
        tables = {"task": {"name": "task.py:make_task", "start": file}, "local": {"seed": 6}}
    plan = resolve(make_plan(tables, folder / "plan.toml"))
    network = first_network(plan, task := load_task(plan))
    assert plan.table == old.plan.table
    x = task.validation().x
    torch.testing.assert_close(network.outputs(network.weights(), x), old.outputs(1, x))


def test_no_file_is_replaced_unasked(table, folder, tmp_path):
    home, new = ["--home", table.home.path], shutil.copy(folder / "new.csv", tmp_path)
    for name in "a.safetensors", "b.md", "out.csv":
        (tmp_path / name).write_text("mine")
    for words, cause in [
        (["export", tmp_path / "a.safetensors"], "a.safetensors exists"),
        (["export", tmp_path / "b.safetensors"], "b.md exists"),
        (["export", tmp_path, "--force"], "is a folder"),
        (["export", tmp_path / "no" / "c"], "no folder"),
        (["predict", new, "--out", tmp_path / "out.csv"], "out.csv exists"),
        (["export", tmp_path / "c.pt"], "Name it .*c.safetensors"),
        (["predict", new, "--out", tmp_path / "out.xlsx"], "are CSV. Name the file .*out.csv"),
        (["predict", new, "--out", tmp_path / "c.csv", "--json"], "are JSON"),
        (["predict", new, "--out", new, "--force"], "which they are made from"),
        (["predict", folder / "new.npz", "--out", tmp_path / "out.csv", "--force"], "cannot be read"),
    ]:
        with refused(cause):
            run(*words, *home)
    assert sorted(path.read_text()[:4] for path in tmp_path.iterdir()) == ["mine"] * 3 + ["who,"]
    run("export", tmp_path / "a.safetensors", "--force", *home)
    assert load_file(tmp_path / "a.safetensors")


def test_predictions_keep_the_rows_order_and_are_safe_in_a_spreadsheet(table, folder, tmp_path):
    lines = (folder / "new.csv").read_text().splitlines()
    (tmp_path / "gap.csv").write_text("\n".join([lines[0], "", *lines[:0:-1]]))
    words = "predict", tmp_path / "gap.csv", "--home", table.home.path, "--keep", "who"
    rows, objects = list(csv.DictReader(io.StringIO(run(*words)))), json.loads(run(*words, "--json"))
    shares = table.outputs(2, table.federation.task.inputs(folder / "new.csv")).softmax(1)[:, 1].flip(0).tolist()
    assert [row[f"probability_{ILL}"] for row in objects] == pytest.approx(shares, abs=1e-6)
    assert [row["prediction"] for row in objects] == [ILL if share > 0.5 else "-1" for share in shares]
    assert [row["row"] for row in objects] == [int(row["row"]) for row in rows] == list(range(3, 43))
    assert {row["prediction"] for row in rows} == {f"'{ILL}", "-1"}
    assert (rows[0]["who"], objects[0]["who"]) == ("'@9-19", "@9-19")


def test_a_threshold_decides_between_two_classes(table, regression, own, folder):
    new, home = folder / "new.csv", table.home.path
    usual = fedledger.predict(new, home=home)
    lower = pd.DataFrame(json.loads(run("predict", new, "--home", home, "--threshold", 0.1, "--json")))
    assert (lower["prediction"] == ILL).tolist() == (usual[f"probability_{ILL}"] >= 0.1).tolist()
    assert (lower["prediction"] == ILL).sum() > (usual["prediction"] == ILL).sum()
    for file, model, threshold, cause in [
        (new, table, 20, "from 0 to 1"),
        (new, table, math.nan, "from 0 to 1"),
        (new, regression, 0.1, "two classes"),
        (folder / "new.npz", own, 0.1, "two classes"),
        (usual, table, None, "reads a file, and was given a DataFrame"),
    ]:
        with refused(cause):
            fedledger.predict(file, home=model.home.path, threshold=threshold)


def test_a_models_module_is_a_copy_on_the_cpu(own):
    model, x = fedledger.load_model(home=own.home.path), torch.randn(5, 4)
    assert torch.allclose(model.module(x), own.outputs(2, x), atol=1e-5)
    model.module.base.weight.zero_()
    assert torch.equal(model.outputs(x), own.outputs(2, x))


def test_check_refuses_what_a_run_would_and_says_what_it_has_not_read(folder):
    plan = folder / "checked.toml"
    plan.write_text('[task]\nname = "table"\nlabel = "outcome"\nvalidation = "validation.csv"')
    assert "can be published" in run("check", plan)
    assert "b.csv fits" in run("check", plan, "--set", 'local.data=["a.csv", "b.csv"]')
    with refused("same as the validation data"):
        run("check", plan, "--set", 'local.data=["a.csv", "validation.csv"]')
    plan.write_text('[task]\nname = "task.py:make_task"\n[privacy]\nmode = "off"')
    assert "mean classification. No peer's records were read" in run("check", plan)


def test_a_long_result_is_one_table(table, folder, tmp_path):
    pd.concat([pd.read_csv(folder / "new.csv")] * 1000).to_parquet(tmp_path / "long.parquet")
    words = "predict", tmp_path / "long.parquet", "--home", table.home.path
    run(*words, "--out", tmp_path / "out.csv")
    found, objects = pd.read_csv(tmp_path / "out.csv"), json.loads(run(*words, "--json"))
    assert found["row"].tolist() == [row["row"] for row in objects] == list(range(1, 40_001))


def test_a_finished_home_and_an_export_need_no_chain_or_ipfs(table, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", None)
    monkeypatch.setattr("socket.socket.connect", None)
    run("export", tmp_path / "m", "--home", table.home.path)
    words = "predict", folder / "new.csv"
    assert run(*words, "--home", table.home.path) == run(*words, "--model", tmp_path / "m")


def test_damaged_models_name_their_cause(table, folder, tmp_path):
    whole = fedledger.export(tmp_path / "m", home=table.home.path).file.read_bytes()
    (tmp_path / "cut").write_bytes(whole[:-5])
    (tmp_path / "nan").write_bytes(whole[:-4] + b"\xff" * 4)
    save_file({"w": torch.zeros(1)}, tmp_path / "other")
    for name, cause in {
        "cut": "cannot be read",
        "nan": "not finite",
        "other": "no model card",
        "no": "No such",
    }.items():
        with refused(cause):
            fedledger.load_model(tmp_path / name)
    with refused("Use 0, for the first model, to 2"):
        fedledger.export(tmp_path / "late", round=3, **table.where)
    home = shutil.copytree(table.home.path, tmp_path / "home")
    (home / LATEST).write_bytes((home / LATEST).read_bytes()[:-4] + bytes(4))
    with pytest.raises(fedledger.FedledgerError, match="do not match their CID"):
        fedledger.load_model(home=home)


def test_rounds_show_the_metrics_of_their_problem_and_compare(regression, table):
    rounds = json.loads(run("ledger", "rounds", *regression.options, "--json"))
    assert [(each["accuracy"], set(each["metrics"])) for each in rounds] == [(None, {"mae", "rmse"})] * 2
    assert run("ledger", "rounds", *regression.options).split()[:5] == ["round", "updates", "mae", "rmse", "loss"]
    rows = csv.DictReader(io.StringIO(run("ledger", "rounds", *regression.options, "--csv")))
    assert [float(row["mae"]) for row in rows] == [each["metrics"]["mae"] for each in rounds]
    first, second = json.loads(run("ledger", "compare", 1, 2, *table.options, "--json"))
    change = re.escape(f"{second['epsilon'] - first['epsilon']:+.4f}")
    assert re.search(rf"epsilon +{first['epsilon']:.4f} .* {change}", run("ledger", "compare", 1, 2, *table.options))


@pytest.mark.parametrize(("kind", "metric", "sign"), [("table", "auc", 1), ("regression", "mae", -1)])
def test_a_peer_that_differs_gains_by_personalising(request, folder, kind, metric, sign):
    home = request.getfixturevalue(kind).home.path
    done = json.loads(run("personalise", "--home", home, "--peer", "peer-3", "--json"))
    assert (done["unit"], done["tuned_on"], done["held_out"]) == ("people", 240, 60)
    before, after = done["global_metrics"][metric], done["personal_metrics"][metric]
    assert sign * (after - before) > 0.1 * before
    words = "predict", folder / "new.csv", "--home", home
    assert run(*words, "--personal", "--peer", "peer-3") != run(*words)
    with refused("peer-1 has no personal model"):
        run(*words, "--personal", "--peer", "peer-1")


def test_held_out_records_never_shape_the_personal_model(table, folder, tmp_path):
    rows, home = pd.read_csv(folder / "odd.csv"), table.home.path
    first = fedledger.personalise(home=home, peer="peer-2", data=folder / "odd.csv")
    weights = fedledger.load_model(first.file).weights
    torch.manual_seed(0)
    held_out = (folds(table.federation.task.read(folder / "odd.csv")) == 0).numpy()
    assert not set(rows["who"][held_out]) & set(rows["who"][~held_out])
    rows.loc[held_out, "age"] = 100 - rows["age"][held_out]
    rows.to_csv(tmp_path / "changed.csv", index=False)
    second = fedledger.personalise(home=home, peer="peer-2", data=tmp_path / "changed.csv")
    assert torch.equal(fedledger.load_model(second.file).weights, weights) and first.passes
    assert second.personal_metrics["auc"] < first.personal_metrics["auc"]


def test_each_fold_has_its_share_of_a_rare_class():
    y = (torch.arange(500) % 50 == 0).long()
    assert folds(Records(y, y))[y == 1].bincount().tolist() == [2] * 5


def test_a_personal_model_stays_local(own, folder, tmp_path):
    home, position = own.home.path, own.history.position
    with refused("Name one with --peer"):
        run("personalise", "--home", home)
    assert "both\nmodels have seen them" in run("personalise", "--home", home, "--peer", "peer-1")
    file = home / "personal" / "peer-1.safetensors"
    assert own.history.position == position and not file.stat().st_mode & 0o077
    exported = fedledger.load_model(fedledger.export(tmp_path / "m", home=home).file)
    assert torch.equal(exported.weights, own.federation.weights(own.history.model(2)))
    with pytest.raises(RuntimeError, match="Missing key"):
        exported.module.load_state_dict(load_file(file))
    plan = make_plan({"task": {"name": "task.py:make_task", "start": str(file)}}, folder / "plan.toml")
    with refused("is a personal model"):
        first_network(plan, load_task(plan))
