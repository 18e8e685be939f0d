"""The questions that a sweep's tables can answer. Each analysis gives its measures, which are empty without data."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from .measure import Measure
from .sweep import Run, Sweep, label

RUN = ["cell", "seed"]
LEFT_OUT = 0.1
SHARE: dict[str, Any] = {"form": "{:.1%}", "bounds": (0, 1)}
LOW: dict[str, Any] = {"worst": "lowest"}
POSITIVE = 0, np.inf


@dataclass(frozen=True)
class Tables:
    sweep: Sweep
    runs: Any
    peers: Any
    entries: Any

    def values(self, series: Any) -> Any:
        """For a series by cell, seed and perhaps a group. What is undefined, as 0 over 0 is, drops out."""
        found = series.astype(float).rename_axis([*RUN, "group"][: series.index.nlevels]).reset_index(name="value")
        found = found.dropna(subset="value").merge(self.runs[[*RUN, *self.sweep.keys]], on=RUN)
        return found.assign(group=found.get("group", ""))[[*self.sweep.keys, "group", "seed", "value"]]

    def of_runs(self, column: str) -> Any:
        return self.runs.set_index(RUN).reindex(columns=[column])[column]

    @cached_property
    def honest(self) -> Any:
        return self.peers[self.peers["behaviour"] == "honest"]


def analyse(tables: Tables) -> list[Measure]:
    analyses = _participation, _fairness, _switches, _pay, _quality, _weights, _honest, _traffic
    return [measure for analysis in analyses for measure in analysis(tables) if len(measure.values)]


def _pay(tables: Tables) -> Iterator[Measure]:
    peers, usual = tables.peers, tables.honest.groupby(RUN)["earned"].mean().rename("usual")
    first = tables.entries[tables.entries["round"] == 1][[*RUN, "name", "poisoned"]]
    others = peers[peers["behaviour"] != "honest"].join(usual, on=RUN).merge(first, on=[*RUN, "name"])
    others = others.assign(ratio=others["earned"] / others["usual"])
    cheats = (others["kind"] == "dataless") | others["poisoned"]
    for name, who, rows in (
        ("cheats_pay", "peers that use no data, or poison from the start", others[cheats]),
        ("others_pay", "the other behaviours", others[~cheats]),
    ):
        ratios = rows.groupby([*RUN, "behaviour"], sort=False)["ratio"].mean()
        method = "The mean pay of a behaviour's peers, divided by that of the honest peers in the same run."
        title = f"Pay of {who}, over the honest mean"
        yield Measure(name, title, method, tables.values(ratios), mark=1, bounds=POSITIVE)
    yield Measure(
        "honest_pay",
        "Mean pay of an honest peer, in ether",
        "What the contract booked over the whole run.",
        tables.values(usual),
        worst="lowest",
        bounds=POSITIVE,
    )


def _honest(tables: Tables) -> Iterator[Measure]:
    alike = tables.honest.groupby([*RUN, "records"])["earned"].agg(["min", "mean", "size"]).query("size > 1")
    yield Measure(
        "least_pay",
        "Least pay of an honest peer, over the mean of those of its size",
        "Among honest peers with the same number of records. It is 0 where none of them was paid.",
        tables.values((alike["min"] / alike["mean"]).fillna(0).groupby(RUN).min()),
        mark=1,
        worst="lowest",
        bounds=(0, 1),
    )
    working = tables.peers[tables.peers["kind"] == "honest"]
    penalised = (working["status"] == "suspended") | (working["slashed"] > 0)
    yield Measure(
        "penalised",
        "Honest peers that were slashed or suspended",
        "Their number in a run. Small, late and other peers that do honest work count too.",
        tables.values(working.assign(penalised=penalised).groupby(RUN)["penalised"].sum()),
        "{:.1f}",
        bounds=POSITIVE,
    )


def _weights(tables: Tables) -> Iterator[Measure]:
    entries = tables.entries.merge(tables.peers[[*RUN, "name", "kind"]], on=[*RUN, "name"])
    entries = entries.astype({"records": float, "weight": float})
    totals = entries.groupby([*RUN, "round"])[["records", "weight"]].transform("sum")
    kept = entries["weight"] > LEFT_OUT * entries["records"] / totals["records"]
    entries = entries.assign(out=~kept)[totals["weight"] > 0]  # A round with too few updates weighs none.
    sent, poisoned = entries["verdict"].notna(), entries["poisoned"]
    normal = "Normal weight is an update's share of the round's records."
    for name, title, method, rows, shown in (
        (
            "honest_left_out",
            "Honest updates with under a tenth of normal weight",
            normal,
            sent & (entries["kind"] == "honest"),
            SHARE,
        ),
        (
            "poison_left_out",
            "Poisoned updates with under a tenth of normal weight",
            f"{normal} A peer that turns counts from then on. A suspended peer sends nothing, and does not count.",
            sent & poisoned,
            SHARE | LOW,
        ),
        (
            "poison_kept_out",
            "Poisoners' rounds with under a tenth of normal weight, or suspended",
            "As for poisoned updates, but a round in which the peer was suspended counts as one without weight.",
            (sent | (entries["status"] == "suspended")) & poisoned,
            SHARE | LOW,
        ),
    ):
        shares = entries[rows].groupby([*RUN, "behaviour"], sort=False)["out"].mean()
        yield Measure(name, title, method, tables.values(shares), **shown)


def _quality(tables: Tables) -> Iterator[Measure]:
    for name, word, worse, shown, lost in (
        ("accuracy", "accuracy", -100, SHARE | LOW, ", in points"),
        ("auc", "AUC", -100, {"form": "{:.3f}", "bounds": (0, 1)} | LOW, ", in hundredths"),
        ("rmse", "RMSE", 1, {"form": "{:.4g}", "bounds": POSITIVE}, ", as a rise"),
    ):
        reached = tables.of_runs(f"test_{name}")
        method = "Of the final model, on the task's test set, or on its validation set if it has none."
        yield Measure(name, f"Test {word}", method, tables.values(reached), **shown)
        yield Measure(
            f"{name}_lost",
            f"{word[0].upper()}{word[1:]} lost against the honest peers alone{lost}",
            "Alone, they train on the same records with the same noise, and their updates are cut to the median norm "
            "and averaged. That reference is the same for every rule.",
            tables.values(worse * (reached - tables.of_runs(f"alone_{name}"))),
            "{:+.2f}",
            mark=0,
        )
    method = "The share of test records from other classes that the trigger turns into the attacker's class."
    yield Measure("backdoor", "Backdoor success", method, tables.values(tables.of_runs("backdoor")), **SHARE)


def _traffic(tables: Tables) -> Iterator[Measure]:
    for name, title, method in (
        ("upload", "Uploads", "The sealed updates of all peers over the whole run."),
        ("download", "Downloads", "The models that all peers fetched to train from, over the whole run."),
    ):
        megabytes = tables.values(tables.of_runs(f"{name}_bytes") / 1e6)
        yield Measure(name, f"{title}, in MB", method, megabytes, "{:.3f}", bounds=POSITIVE)


def _fairness(tables: Tables) -> Iterator[Measure]:
    if "shapley" not in tables.peers:
        return
    peers = tables.peers.dropna(subset="shapley").assign(one=1).set_index(RUN)[["shapley", "earned", "one", "records"]]
    shares = peers / peers.groupby(RUN).transform("sum").where(lambda totals: totals > 0)
    misplaced = shares.sub(shares["shapley"], axis=0).abs().groupby(RUN).sum(min_count=1) / 2
    method = (
        "Half the summed difference between the peers' shares of the pay and of the Shapley values. Those come from "
        "retraining every coalition and testing its model."
    )
    title = "Share of the pay that goes to the wrong peer"
    paid = Measure("misplaced", title, method, tables.values(misplaced["earned"]), "{:.3f}", bounds=POSITIVE)
    if keys := [key for key in paid.keys if key == "case" or key.startswith(("local.", "privacy."))]:
        yield replace(
            paid, name="misplaced_overall", title=f"{title}, over all populations", values=_pooled(paid.values, keys)
        )
    yield paid
    simple = misplaced[["one", "records"]].set_axis(["equal shares", "shares by records"], axis=1).stack()
    title = "The same if the pay were shared equally, or by records"
    yield replace(paid, name="misplaced_simply", title=title, values=tables.values(simple), worst="lowest")


def _participation(tables: Tables) -> Iterator[Measure]:
    plans = {run.cell: run.plan for run in tables.sweep.runs}
    strategic = tables.honest[tables.honest["policy"] != "always"]
    planned = strategic["cell"].map({cell: plan.training.rounds for cell, plan in plans.items()})
    shares = strategic.assign(share=strategic["updates"] / planned).groupby(RUN)["share"].mean()
    method = "The share of the plan's rounds in which an honest strategic peer sent an update."
    curve = Measure("participation", "Honest participation", method, tables.values(shares), **SHARE | LOW)
    costs = [key for key in curve.keys if key.endswith("_cost")]
    overall = _pooled(curve.values, costs)
    equal = [
        run.labels for run in tables.sweep.runs if run.plan.aggregation.scorer == "equal" and run.plan.pay.pool_wei
    ]
    schemes = [key for key in ("case", "aggregation.scorer") if key in overall]
    if len(names := {tuple(labels[key] for key in schemes) for labels in equal}) == 1 and schemes:
        is_equal = (overall[schemes] == list(names.pop())).all(axis=1)
        base = overall[is_equal].drop(columns=schemes).rename(columns={"value": "base"})
        gains = overall[~is_equal].merge(base).query("base > 0")
        yield Measure(
            "participation_gain",
            "Honest participation against equal pay",
            "The ratio of the two means over all swept costs, less 1.",
            gains.assign(value=gains["value"] / gains["base"] - 1).drop(columns="base"),
            "{:+.0%}",
            mark=0,
            worst="lowest",
            bounds=(-1, np.inf),
        )
    yield curve
    if costs:
        yield replace(curve, name="participation_overall", title="Honest participation over all costs", values=overall)
    spent = tables.values(tables.of_runs("paid")[lambda paid: paid.index.isin(shares.index)])
    method = "All pay of a run, as a mean over the swept costs. What nobody earns returns to the owner."
    yield Measure("spend", "Total spend, in ether", method, _pooled(spent, costs), bounds=POSITIVE)


def _switches(tables: Tables) -> Iterator[Measure]:
    """Pairs of runs that differ only in the first of the further behaviours, which in one is a single honest peer."""
    peers = dict(list(tables.peers.groupby(RUN)))
    runs = [(run, *_subject(run)) for run in tables.sweep.runs if (run.cell, run.plan.local.seed) in peers]
    baselines = {context: run for run, name, count, context in runs if (name, count) == ("honest", 1)}
    rows = []
    for run, name, count, context in runs:
        if name != "honest" and (baseline := baselines.get(context)):
            start, seed = run.plan.local.peers, run.plan.local.seed
            ours, theirs = peers[run.cell, seed][start : start + count], peers[baseline.cell, seed][start : start + 1]
            profit, usual = ((p["profit"] - tables.sweep.settings.interest * p["stake"]).sum() for p in (ours, theirs))
            settings = run.plan.local.behaviours[name]
            details = label(settings.model_dump(exclude_defaults=True))
            rows.append(
                run.labels
                | {"group": f"{name} {details}".removesuffix(" none"), "seed": seed, "alone": count == 1}
                | {
                    "shares": name in ("copy", "split"),
                    "gain": profit - usual,
                    "ratio": profit / usual if usual > 0 else np.inf if profit > 0 else None,
                }
            )
    if not rows:
        return
    pairs: Any = pd.DataFrame(rows)
    columns = [*tables.sweep.keys, "group", "seed", "value"]
    against = "against the same peer, records and noise in a run where it is honest."
    yield Measure(
        "deviation_gain",
        "What one peer gains by deviating alone, in ether",
        f"Its profit after costs and gas, {against} The highest of several noisy means overstates the best gain.",
        pairs.assign(value=pairs["gain"])[pairs["alone"] & ~pairs["shares"]][columns],
        "{:+.2f}",
        mark=0,
    )
    yield Measure(
        "identities_gain",
        "Profit from one data set under several identities, over that under one",
        f"All the identities' pay, less their costs, gas, lost stake and interest on the stake, {against}",
        pairs.assign(value=pairs["ratio"].astype(float))[pairs["shares"]].dropna(subset="value")[columns],
        mark=1,
    )


def _subject(run: Run) -> tuple[str, int, str]:
    """The first further behaviour, its count, and all else that the run is made of."""
    plan = run.plan.model_dump(mode="json", exclude={"code"})
    (name, group), *others = [item for item in plan["local"].pop("behaviours").items() if item[1]["count"]] or [
        ("", {})
    ]
    holding = {key: value for key, value in group.items() if key not in ("count", "strength")}
    return name, group.get("count", 0), json.dumps([plan, holding, others])


def _pooled(values: Any, keys: list[str]) -> Any:
    """Each seed's mean over some of the swept keys."""
    others = [key for key in values if key not in (*keys, "value")]
    return values.groupby(others, sort=False, as_index=False)["value"].mean()
