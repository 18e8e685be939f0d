"""An experiment's tables, and the folder that holds them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from ..common.files import write
from ..common.text import inert, printable
from .analyses import RUN, Tables, analyse
from .measure import Measure
from .sweep import Sweep, describe
from .workers import Failure

TABLES = ("runs", "rounds", "peers", "peer_rounds")
FIGURES = ("group", "mean", "low", "high", "least", "most", "seeds")
NEEDS = {
    ("cheats_pay",): 'honest peers, and a behaviour that uses no data or poisons: your own needs a kind, as "dataless"',
    ("others_pay",): "honest peers, and a behaviour that is not among those of cheats_pay",
    ("poison_left_out", "poison_kept_out"): 'a behaviour that poisons: your own needs kind = "poison"',
    ("backdoor",): "the behaviour backdoor",
    ("accuracy_lost", "auc_lost", "rmse_lost"): 'retrain = "alone" under [sweep], and a task with that metric',
    ("misplaced", "misplaced_simply"): 'retrain = "shapley" under [sweep]',
    ("misplaced_overall",): 'retrain = "shapley", and cases or a swept key of [local] or [privacy]',
    ("deviation_gain",): "one further peer, and a cell that differs only in having honest = 1 in its place",
    ("identities_gain",): "copy or split, and a cell that differs only in having honest = 1 in its place",
    ("participation", "spend"): 'a local.policy other than "always"',
    ("participation_overall",): 'a local.policy other than "always", and a swept cost',
    ("participation_gain",): 'a local.policy other than "always", and one paying case with the scorer "equal"',
}
DUST = 1e-6


@dataclass(frozen=True, repr=False)
class Results:
    """Each data frame is also a CSV file of its name in `folder`."""

    sweep: Sweep
    folder: Path
    runs: pd.DataFrame
    rounds: pd.DataFrame
    peers: pd.DataFrame
    peer_rounds: pd.DataFrame
    failures: pd.DataFrame
    settings: dict[str, Any]
    measures: list[Measure]

    @property
    def title(self) -> str:
        return self.sweep.settings.title or self.sweep.path.stem

    @cached_property
    def summary(self) -> pd.DataFrame:
        rows = [{"measure": m.name, **row} for m in self.measures for row in m.rows()]
        return pd.DataFrame(rows, columns=["measure", *self.sweep.keys, *FIGURES])

    @property
    def leading(self) -> list[Measure]:
        """Those that answer the file's question. If it names none, the first."""
        names = self.sweep.settings.answer
        return [m for name in names for m in self.measures if m.name == name] if names else self.measures[:1]

    @cached_property
    def warnings(self) -> list[str]:
        """What a reader of the answer must know beside it."""
        if self.runs.empty:
            return []
        found, measured = [], {measure.name for measure in self.measures}
        for name in self.sweep.settings.answer:
            needs = next((f" It needs {text}." for names, text in NEEDS.items() if name in names), "")
            found += [f"No run gives {name}.{needs}"] * (name not in measured)
        runs = f"of {len(self.runs)} runs"
        if early := sum(map(bool, self.runs["stopped"].fillna(""))):
            found.append(f"In {early} {runs}, the federation ended early. runs.csv says why, under stopped.")
        if short := self._short_of_money():
            found.append(f"In {short} {runs}, the pool ran out before every score was paid. Raise pay.pool.")
        return found

    def _short_of_money(self) -> int:
        """The contract owes each peer for the high of its running score."""
        terms = {run.cell: run.plan.pay for run in self.sweep.runs}
        peer, entries = [*RUN, "name"], self.peer_rounds.reindex(columns=[*RUN, "name", "score"])
        running: Any = entries.assign(high=entries.groupby(peer)["score"].cumsum().clip(lower=0))
        highs = running.groupby(peer)["high"].max().groupby(RUN).sum().to_dict()
        return sum(
            highs.get((cell, seed), 0) * float(terms[cell].reward_per_halving) > (1 + DUST) * terms[cell].pool_ether > 0
            for cell, seed in zip(self.runs["cell"], self.runs["seed"], strict=True)
        )

    def __repr__(self) -> str:
        lines = [self.sweep.settings.question or self.title]
        for measure in self.leading:
            lines += ["", measure.title, *(f"  {line}" for line in measure.answer())]
        if any(measure.figures["seeds"].max() > 1 for measure in self.leading):
            lines += ["", "Means over the seeds, with 95% confidence intervals."]
        for warning in self.warnings:
            lines += ["", warning]
        return "\n".join(map(printable, [*lines, "", f"Report: {self.folder / 'report.html'}"]))

    def overview(self) -> dict[str, Any]:
        return {
            "title": self.title,
            "question": self.sweep.settings.question,
            "answer": {measure.name: measure.answer() for measure in self.leading},
            "warnings": self.warnings,
            "out": str(self.folder),
            "report": str(self.folder / "report.html"),
            "runs": len(self.sweep.runs),
            **{name: json.loads(getattr(self, name).to_json(orient="records")) for name in ("failures", "summary")},
        }

    def save(self) -> None:
        from .report import render

        for name in *TABLES, "summary", "failures":
            write(self.folder / f"{name}.csv", _csv(getattr(self, name)))
        write(self.folder / "settings.json", json.dumps(self.settings, indent=1).encode())
        write(self.folder / "report.html", render(self).encode(errors="backslashreplace"))


def gather(
    sweep: Sweep,
    folder: Path,
    inputs: Sequence[Any],
    played: Sequence[Any],
    retrained: Sequence[Mapping[tuple[int, ...], Any]],
) -> Results:
    """The last three have an item for each run."""
    rows: dict[str, list[dict[str, Any]]] = {name: [] for name in TABLES}
    failures = []
    for run, result, coalitions in zip(sweep.runs, played, retrained, strict=True):
        where = run.where
        if failed := next((each for each in (result, *coalitions.values()) if isinstance(each, Failure)), None):
            cause = failed.cause if failed is result else f"retraining: {failed.cause}"
            failures.append(where | {"run": describe(where), "cause": cause, "trace": failed.trace})
        elif coalitions:
            _add_retrained(result, coalitions)
        for name in TABLES if failed is not result else ():
            rows[name] += (where | row for row in result[name])
    columns = list(sweep.runs[0].where)
    tables = {name: pd.DataFrame(found, columns=None if found else columns) for name, found in rows.items()}
    known = next((found for found in inputs if not isinstance(found, Failure)), {})
    settings = {
        "file": sweep.path.name,
        "versions": known.get("versions", {}),
        "software": known.get("software"),
        "sweep": sweep.settings.model_dump(mode="json"),
        "cells": _cells(sweep),
    }
    measures = analyse(Tables(sweep, tables["runs"], tables["peers"], tables["peer_rounds"])) if rows["runs"] else []
    failed = pd.DataFrame(failures, columns=[*columns, "run", "cause", "trace"])
    return Results(sweep, folder, **tables, failures=failed, settings=settings, measures=measures)


def _add_retrained(result: dict[str, Any], coalitions: Mapping[tuple[int, ...], Mapping[str, float]]) -> None:
    everyone = coalitions[max(coalitions, key=len)]
    result["runs"][0] |= {f"alone_{name}": value for name, value in everyone.items()}
    if len(coalitions) > 1:
        from ..learning.scorers import shapley_values

        name, sign = next(pair for pair in (("auc", 1), ("accuracy", 1), ("rmse", -1)) if pair[0] in everyone)
        ordered = sorted(coalitions, key=lambda members: sum(2**place for place in members))
        values = shapley_values([sign * coalitions[members][name] for members in ordered])
        for peer, value in zip(result["peers"], values, strict=True):
            peer["shapley"] = value


def _cells(sweep: Sweep) -> list[dict[str, Any]]:
    cells: dict[int, dict[str, Any]] = {}
    for run in sweep.runs:
        if run.cell not in cells:
            plan = run.plan.model_dump(mode="json", exclude={"folder": True, "local": {"seed"}})
            cells[run.cell] = {"cell": run.cell, "values": run.labels, "seeds": [], "plan": plan}
        cells[run.cell]["seeds"].append(run.plan.local.seed)
    return list(cells.values())


def _csv(table: pd.DataFrame) -> bytes:
    texts = {name: column.map(inert) for name, column in table.items() if column.dtype.kind == "O"}
    return table.assign(**texts).rename(columns=inert).to_csv(index=False, lineterminator="\n").encode()  # pyright: ignore
