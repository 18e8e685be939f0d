"""One quantity under each setting of a sweep, with its confidence interval over seeds."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import pandas as pd

LISTED = 6  # An answer names each setting up to this many, and otherwise the two ends.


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
    telling: Literal["highest", "lowest"] = "highest"
    """Which of a setting's groups an answer names."""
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
        return [key for key in self.keys if self.values[key].nunique() > 1]

    def rows(self) -> list[dict[str, Any]]:
        return [row | {"setting": setting(row, self.varied)} for row in self.figures.to_dict("records")]

    def number(self, value: float) -> str:
        text = "" if pd.isna(value) else self.form.format(value)
        return text if any(digit in text for digit in "123456789") else text.lstrip("+-")

    def interval(self, row: Mapping[str, Any]) -> str:
        return f"{self.number(row['low'])} to {self.number(row['high'])}" if row["seeds"] > 1 else "one seed"

    def answer(self) -> list[str]:
        """The figures in a few lines."""
        settings: dict[str, list[dict[str, Any]]] = {}
        for row in self.rows():
            settings.setdefault(row["setting"], []).append(row)
        pick = max if self.telling == "highest" else min
        rows = [pick(groups, key=lambda row: row["mean"]) for groups in settings.values()]
        leads = [""] * len(rows)
        if len(rows) > LISTED:
            leads, rows = ["from ", "to "], [end(rows, key=lambda row: row["mean"]) for end in (min, max)]
        lines = []
        for lead, row in zip(leads, rows, strict=True):
            which = f", the {self.telling} of {count}" if (count := len(settings[row["setting"]])) > 1 else ""
            figure = f"{self.number(row['mean'])} ({self.interval(row)})" + f" for {row['group']}{which}" * bool(
                row["group"]
            )
            lines.append(lead + ": ".join(filter(None, [row["setting"], figure])))
        return lines


def setting(row: Mapping[str, Any], keys: list[str]) -> str:
    return ", ".join(str(row[key]) if key == "case" else f"{short(key)} {row[key]}" for key in keys)


def short(key: str) -> str:
    """A key without its section, where that is still clear."""
    section, _, name = key.partition(".")
    return f"{section} {name}" if name in ("mode", "name", "lr") else name or section
