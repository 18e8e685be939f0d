"""An experiment's tables, and the folder that holds them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from ..common.files import write
from ..common.text import inert
from .analyses import Tables, analyse
from .measure import Measure
from .sweep import Sweep, describe
from .workers import Failure

TABLES = ("runs", "rounds", "peers", "peer_rounds")
FIGURES = ("group", "mean", "low", "high", "least", "most", "seeds")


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
        """Those that answer the file's question. If it names none that were measured, the first."""
        asked = [m for name in self.sweep.settings.answer for m in self.measures if m.name == name]
        return asked or self.measures[:1]

    def overview(self) -> dict[str, Any]:
        return {
            "title": self.title,
            "question": self.sweep.settings.question,
            "answer": {measure.name: measure.answer() for measure in self.leading},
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
