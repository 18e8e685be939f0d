"""The limits of a plan, and the time and room that a local run is given below them."""

import shutil
import socket
from types import SimpleNamespace

import pytest
from test_run import Shell

from fedledger.common.errors import BadInput
from fedledger.network.pacing import UNHURRIED_S, Patience, paced, shortage
from fedledger.planfile import load_plan

HUGE = """
import torch, fedledger

def model():
    module = torch.nn.Linear(4, 2)
    module.spare = torch.nn.Parameter(torch.zeros(1).expand(100_000_000))
    return module

def make_task():
    x = torch.randn(300, 4)
    return fedledger.Task(model=model, data=lambda site: None, validation=(x, (x[:, 0] > 0).long()))
"""


@pytest.mark.parametrize(
    ("within", "beyond"),
    [("local.peers=1000", "local.peers=1001"), ("training.rounds=10000", "training.rounds=10001")],
)
def test_peers_and_rounds_are_refused_past_their_limits(within, beyond):
    assert load_plan(None, ["local.behaviours={}", within])
    with pytest.raises(BadInput, match=within.partition("=")[2]):
        load_plan(None, ["local.behaviours={}", beyond])


@pytest.mark.parametrize(
    "words", [("run",), ("experiment",), ("create", "--home", "owner", "--host", "127.0.0.1")], ids=lambda w: w[0]
)
def test_a_model_past_the_limit_is_refused_before_a_run_or_a_budget_is_made(tmp_path, words):
    (tmp_path / "task.py").write_text(HUGE)
    sweep = "sweep.seeds = [0]" if words[0] == "experiment" else ""
    (tmp_path / "plan.toml").write_text(f'task.name = "task.py:make_task"\n{sweep}')
    errors = Shell(tmp_path)(*words, "plan.toml", code=2, XDG_DATA_HOME=str(tmp_path / "data")).stderr
    assert "100,000,010 weights to train, and the limit is 100,000,000" in errors
    assert not {"runs", "data", "owner"} & {path.name for path in tmp_path.iterdir()}


def waits(*overrides, weights=1000, all_answer=True):
    terms = paced(load_plan(None, ["local.behaviours={}", *overrides]), weights, all_answer).round
    return terms.deadline_s, terms.patience_s


def test_waits_that_a_plan_leaves_unset_stretch_with_the_run():
    assert waits() == (UNHURRIED_S, 10)
    assert waits(all_answer=False) == (120, 10)
    assert waits("local.peers=1000", all_answer=False) == (2400, 200)
    assert waits("local.peers=10", weights=25_000_000, all_answer=False) == (6000, 500)
    assert waits("local.peers=1000", weights=100_000_000, all_answer=False) == (UNHURRIED_S, UNHURRIED_S)


def test_waits_that_a_plan_names_are_kept_even_at_their_defaults():
    assert waits("local.peers=1000", "round.deadline_s=120", "round.patience_s=10") == (120, 10)


@pytest.mark.parametrize(
    ("settings", "found", "voted_s", "limit_s"),
    [
        ((), 0, 1, 600),
        ((), 0, 100, 6000),
        ((), 1, 100, UNHURRIED_S),
        (("round.patience_s=2",), 0, 100, 120),
    ],
    ids=["disagreement", "slow scoring", "resumed", "named"],
)
def test_a_round_that_no_quorum_signs_is_given_up_by_the_time_of_its_first_vote(settings, found, voted_s, limit_s):
    patience = Patience(load_plan(None, settings))
    for _ in range(2):
        patience.begin(found)
        assert not patience.is_over(voted_s - 1, found)
        assert [patience.is_over(s, 1) for s in (voted_s, limit_s, limit_s + 1)] == [False, False, True]


def test_a_run_that_may_fill_its_disk_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=5e9))
    settings = "local.behaviours={}", "local.peers=10", "training.rounds=20"
    assert "may store 23.0 GB, and its disk has 5.0" in shortage(tmp_path, load_plan(None, settings), 10**8, 10**8)
    assert shortage(tmp_path, load_plan(None, [*settings, "round.keep_updates=1"]), 10**8, 10**8) is None


def test_too_many_steps_by_epochs_are_refused_before_a_run_is_made(tmp_path):
    settings = "--set", "training.epochs=1000", "--set", "training.batch=1"
    errors = Shell(tmp_path)("run", *settings, "--home", "run", code=2).stderr
    assert "private steps" in errors and not (tmp_path / "run").exists()


def test_an_address_with_no_ray_cluster_is_refused_before_a_run_is_made(tmp_path):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        errors = Shell(tmp_path)("run", "--ray", address, "--home", "run", code=2).stderr
    assert f"there is no Ray cluster at {address}" in errors and not (tmp_path / "run").exists()
