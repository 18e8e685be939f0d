"""Each analysis, on small tables whose answers can be worked out on paper."""

import math

import pandas as pd
import pytest

from fedledger.experiments.results import gather
from fedledger.experiments.sweep import load_sweep
from fedledger.experiments.workers import Failure

PEER = {"behaviour": "honest", "kind": "honest", "policy": "always", "status": "active", "records": 100}
MONEY = {"earned": 1.0, "slashed": 0.0, "profit": 1.0, "stake": 1.0, "updates": 1}
ENTRY = {"status": "active", "verdict": "usable", "poisoned": False, "records": 100, "weight": 0.25}


def played(*peers, **run):
    """A run's tables. A peer may have `rounds`, each with what is unusual in it."""
    rows = [PEER | MONEY | {"name": f"peer-{i}"} | peer for i, peer in enumerate(peers)]
    entries = [
        ENTRY | {"round": number, "name": row["name"], "behaviour": row["behaviour"]} | entry
        for row in rows
        for number, entry in enumerate(row.pop("rounds", [{}]), 1)
    ]
    totals = {"paid": sum(row["earned"] for row in rows), "test_accuracy": 0.5, "stopped": ""}
    return {"runs": [totals | run], "rounds": [], "peers": rows, "peer_rounds": entries}


@pytest.fixture
def summary(tmp_path):
    def summary(text, play, retrained=None, save=False):
        (tmp_path / "sweep.toml").write_text(f"[sweep]\n{text}")
        runs = (sweep := load_sweep(tmp_path / "sweep.toml")).runs
        results = gather(sweep, tmp_path, [{}] * len(runs), list(map(play, runs)), [retrained or {}] * len(runs))
        if save:
            results.save()
        return results.summary.set_index("measure")

    return summary


def means(summary, name, by="group"):
    return pytest.approx(summary.loc[[name]].set_index(by)["mean"].to_dict())


def test_pay_is_over_the_honest_mean_with_students_interval(summary):
    def play(run):
        rider = {"behaviour": "noise", "kind": "dataless", "earned": 2 * (10 + run.plan.local.seed)}
        turncoat = {"behaviour": "sleeper", "kind": "poison", "earned": 4, "status": "suspended"}
        small = {"behaviour": "small", "earned": 0, "status": "suspended"}
        return played({"earned": 1}, {"earned": 3}, rider, turncoat, small)

    found = summary("seeds = [0, 1, 2]", play)
    figures = found.loc["cheats_pay", ["mean", "low", "high", "least", "most", "seeds"]]
    assert list(figures) == pytest.approx([11, 11 - 4.30265 / 3**0.5, 11 + 4.30265 / 3**0.5, 10, 12, 3])
    assert means(found, "others_pay") == {"sleeper": 2, "small": 0}
    assert (found.loc["least_pay", "mean"], found.loc["penalised", "mean"]) == (0.5, 1)


def test_a_cheat_that_takes_all_the_pay_is_not_hidden(summary):
    riders = [{"behaviour": name, "kind": "dataless", "earned": pay} for name, pay in (("noise", 1), ("pair", 0))]
    found = summary("seeds = [0, 1]", lambda run: played({"earned": 0}, *riders), save=True)
    assert means(found, "cheats_pay") == {"noise": math.inf}


def test_a_run_in_which_honest_work_does_not_pay_is_not_dropped(summary):
    found = summary("seeds = [0, 1]", lambda run: played(*[{"earned": run.plan.local.seed}] * 2))
    assert found.loc["least_pay", "mean"] == 0.5

    def play(run):
        return played({}, *({"behaviour": name, "profit": name == "copy"} for name in run.plan.local.cast[1:]))

    found = summary("local.behaviours = [{ honest = 1 }, { copy = 2 }]\n[local]\npeers = 1", play, save=True)
    assert found.loc["identities_gain", "mean"] == math.inf


def test_a_sweep_in_which_every_run_failed_still_has_its_report(summary, tmp_path):
    assert summary("seeds = [0, 1]", lambda run: Failure("<broken>"), save=True).empty
    assert "seed = 1: &lt;broken&gt;" in (tmp_path / "report.html").read_text()


def test_a_run_without_honest_peers_has_no_figures_about_them(summary):
    found = summary("", lambda run: played({"behaviour": "noise", "kind": "dataless"}), save=True)
    assert list(found.index) == ["accuracy"]


def test_one_seed_gives_no_interval(summary):
    assert pd.isna(summary("", lambda run: played({})).loc["honest_pay", "low"])


def test_a_turncoats_updates_count_once_it_has_turned(summary):
    away = {"poisoned": True, "status": "suspended", "verdict": None, "records": None, "weight": None}
    rounds = [
        {"weight": 0},
        {"poisoned": True, "weight": 0.06},
        {"poisoned": True, "weight": 0.04},
        away,
        {"weight": 0},
    ]
    honest = {"rounds": [{"weight": 1}, {"weight": 0.94}, {"weight": 0.04}, {"weight": 1}, {"weight": 0}]}
    found = summary("", lambda run: played(honest, {"behaviour": "sleeper", "kind": "poison", "rounds": rounds}))
    assert means(found, "poison_left_out") == {"sleeper": 1 / 2}
    assert means(found, "poison_kept_out") == {"sleeper": 2 / 3}
    assert means(found, "honest_left_out") == {"honest": 1 / 4}


def test_pay_is_held_against_shapley_values(summary):
    worths = {(): 0.1, (0,): 0.7, (1,): 0.3, (0, 1): 0.9}  # The values are 0.6 and 0.2.
    retrained = {members: {"accuracy": worth} for members, worth in worths.items()}
    found = summary("", lambda run: played({"earned": 9}, {"earned": 1, "records": 300}), retrained)
    assert found.loc["misplaced", "mean"] == pytest.approx(0.15)
    assert means(found, "misplaced_simply") == {"equal shares": 0.25, "shares by records": 0.5}
    assert found.loc["accuracy_lost", "mean"] == pytest.approx(40)


def test_participation_is_held_against_equal_pay(summary):
    sent = {("none", 0): 2, ("none", 1): 1, ("equal", 0): 8, ("equal", 1): 2, ("evidence", 0): 9, ("evidence", 1): 6}
    cases = 'cases.none = { pay.pool = 0, aggregation.scorer = "equal" }\ncases.equal.aggregation.scorer = "equal"'

    def play(run):
        rider = {"behaviour": "noise", "kind": "dataless", "updates": 10}
        return played({"policy": "learner", "updates": sent[tuple(run.labels.values())]}, rider)

    found = summary(f"local.round_cost = [0, 1]\n{cases}\ncases.evidence = {{}}", play)
    assert means(found, "participation_overall", "case") == {"none": 0.15, "equal": 0.5, "evidence": 0.75}
    assert means(found, "participation_gain", "case") == {"none": -0.7, "evidence": 0.5}


def test_a_deviation_is_held_against_the_same_peer_when_honest(summary):
    def play(run):
        scale = 1 if run.plan.pay.payout == "progress" else 10
        others = [
            {"behaviour": name, "profit": scale * {"honest": 2, "copy": 1.5}.get(name, 5)}
            for name in run.plan.local.cast[1:]
        ]
        return played({}, *others)

    behaviours = "[{ honest = 1 }, { copy = 2 }, { inflate = { strength = 3 } }, { scaled = 1, noise = 1 }]"
    text = (
        f'interest = 0.5\npay.payout = ["progress", "fixed-pot"]\nlocal.behaviours = {behaviours}\n[local]\npeers = 1'
    )
    found = summary(text, play)
    assert set(found.loc["deviation_gain", "group"]) == {"inflate strength=3.0"}
    assert means(found, "deviation_gain", "pay.payout") == {"progress": 3, "fixed-pot": 30}
    assert means(found, "identities_gain", "pay.payout") == {"progress": 2 / 1.5, "fixed-pot": 29 / 19.5}


def test_an_answer_among_many_settings_gives_each_methods_worst(tmp_path):
    (tmp_path / "sweep.toml").write_text(
        '[sweep]\nprivacy.epsilon = [4, 1, 2, 8]\naggregation.rule = ["mean", "trust"]'
    )
    runs = (sweep := load_sweep(tmp_path / "sweep.toml")).runs
    tables = [played({}, test_accuracy=run.plan.privacy.epsilon / 10 + run.cell % 2 / 100) for run in runs]
    measures = {measure.name: measure for measure in gather(sweep, tmp_path, [{}] * 8, tables, [{}] * 8).measures}
    assert measures["accuracy"].answer() == [
        "mean: at least 11.0% (one seed), for epsilon 1",
        "trust: at least 10.0% (one seed), for epsilon 1",
    ]
