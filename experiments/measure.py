"""One quantity under each setting of a sweep, with its confidence interval over seeds."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import pandas as pd

LISTED = 6  # An answer names each setting up to this many.
SELF_NAMING = (
    *("case", "local.behaviours", "local.split"),
    *("aggregation.rule", "aggregation.scorer", "aggregation.codec", "pay.payout"),
)


@dataclass(frozen=True)
class Measure:
    name: str
    title: str
    method: str
    values: Any
    """A data frame with the keys that tell settings apart, `group`, `seed` and `value`."""
    form: str = "{:.2f}"
    mark: float | None = None
    """The value that stands for no difference."""
    worst: Literal["highest", "lowest"] = "highest"
    bounds: tuple[float, float] = (-math.inf, math.inf)

    @property
    def keys(self) -> list[str]:
        return [key for key in self.values if key not in ("group", "seed", "value")]

    @cached_property
    def figures(self) -> Any:
        """For each setting and group: the mean over seeds, Student's 95% interval, and the extremes."""
        from scipy.special import stdtrit

        seeds = self.values.groupby([*self.keys, "group"], sort=False)["value"]
        found = seeds.agg(mean="mean", error="sem", least="min", most="max", seeds="count").reset_index()
        reach = found.pop("error") * stdtrit(found["seeds"] - 1, 0.975)
        return found.assign(
            low=(found["mean"] - reach).clip(*self.bounds), high=(found["mean"] + reach).clip(*self.bounds)
        )

    @cached_property
    def varied(self) -> list[str]:
        """The keys that a reader needs. A cast of peers is not one where each behaviour is in one cast only."""
        keys = [key for key in self.keys if self.values[key].nunique() > 1]
        others = [key for key in keys if key not in ("case", "local.behaviours")]
        if self.values["group"].nunique() > 1 and not self.figures.duplicated([*others, "group"]).any():
            return others
        return keys or [key for key in self.keys if key == "case"]

    @property
    def is_flat(self) -> bool:
        """Whether it reads the same in every run."""
        return self.number(self.values["value"].min()) == self.number(self.values["value"].max())

    def rows(self) -> list[dict[str, Any]]:
        return [row | {"setting": setting(row, self.varied)} for row in self.figures.to_dict("records")]

    def number(self, value: float) -> str:
        text = "" if pd.isna(value) else self.form.format(value)
        return text if any(digit in text for digit in "123456789") else text.lstrip("+-")

    def interval(self, row: Mapping[str, Any]) -> str:
        low, high = self.number(row["low"]), self.number(row["high"])
        if not low:
            return "one seed" if row["seeds"] == 1 else "no interval"
        return "in every seed" if low == high else f"{low} to {high}"

    def answer(self) -> list[str]:
        """A line for each setting, with its worst group. Among many, one for each method, with its worst setting."""
        rows, keys = self.rows(), self.varied
        if len(rows) > 1 and self.is_flat:
            return [f"{self.number(rows[0]['mean'])} throughout"]
        if len({row["setting"] for row in rows}) > LISTED:
            keys = ([key for key in keys if key.startswith(("aggregation.", "pay.payout"))] or keys)[:1]
        if len(lines := grouped(rows, lambda row: setting(row, keys))) > 2 * LISTED:
            keys, lines = [], {"": rows}
        pick, bound = (max, "at most ") if self.worst == "highest" else (min, "at least ")
        answer = []
        for name, among in lines.items():
            row = pick(among, key=lambda row: row["mean"])
            figure = f"{bound * (len(among) > 1)}{self.number(row['mean'])} ({self.interval(row)})"
            where = joined(setting(row, [key for key in self.varied if key not in keys]), row["group"])
            answer.append(joined(name, f"{figure}, for {where}" if where else figure))
        return answer


def grouped(rows: Sequence[dict[str, Any]], name_of: Callable[[Any], str]) -> dict[str, list[dict[str, Any]]]:
    groups: dict[str, list[dict[str, Any]]] = {}
    for row in rows:
        groups.setdefault(name_of(row), []).append(row)
    return groups


def joined(*names: str) -> str:
    return ": ".join(filter(None, names))


def setting(row: Mapping[str, Any], keys: list[str]) -> str:
    return ", ".join(f"{row[key]}" if key in SELF_NAMING else f"{short(key)} {row[key]}" for key in keys)


def short(key: str) -> str:
    """A key without its section, where that is still clear."""
    section, _, name = key.partition(".")
    return f"{section} {name}" if name in ("mode", "name", "lr") else name or section
