"""A measure as a picture, in SVG."""

import io
import math
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from ..common.text import printable
from .measure import Measure, grouped, joined, setting, short

MAX_POINTS = 200
WIDTH = 42  # Of a label, in characters.
COLOURS = (
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
    "#000000",
    "#8c6d31",
)  # After Okabe and Ito.
MARKERS = "osD^vP*X"
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "fedledger",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "#e6e6e6",
    "axes.axisbelow": True,
}

Rows = Sequence[dict[str, Any]]


def plot(measure: Measure) -> bytes | None:
    """Curves if a number is swept, and otherwise dots. None if there is too much to read, or nothing to compare."""
    rows = measure.rows()
    if measure.is_flat or not 1 < len(rows) <= MAX_POINTS:
        return None
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The browser draws the text, with its own fonts.
        figure = Figure((8, 3.6), layout="constrained")
        axes = figure.subplots()
        series = _curves(axes, measure, rows) or _dots(figure, axes, measure, rows)
        if len(series) > 1:
            names = [_wrapped(name) for name in series]
            across = min(len(names), 105 // (10 + min(WIDTH, max(map(len, names)))))
            figure.legend(series.values(), names, loc="outside upper center", ncols=across, frameon=False)
            figure.set_figheight(figure.get_figheight() + 0.2 * math.ceil(len(names) / across))
        figure.savefig(
            picture := io.BytesIO(), format="svg", metadata=dict.fromkeys(("Date", "Creator", "Type", "Format"))
        )
    return picture.getvalue()


def _curves(axes: Axes, measure: Measure, rows: Rows) -> dict[str, Any]:
    numeric = [key for key in measure.varied if measure.values[key].dtype.kind in "if"]
    if not (x := next((key for key in numeric if measure.values[key].nunique() > 2), None)):
        return {}
    others = [key for key in measure.varied if key != x]
    curves = grouped(sorted(rows, key=lambda row: row[x]), lambda row: joined(setting(row, others), row["group"]))
    if len(curves) > len(COLOURS):
        return {}
    series = {}
    for (name, curve), colour, marker in zip(curves.items(), COLOURS, MARKERS, strict=False):
        at, mean, low, high = ([row[field] for row in curve] for field in (x, "mean", "low", "high"))
        axes.fill_between(at, low, high, color=colour, alpha=0.13, linewidth=0)
        series[name] = axes.plot(at, mean, color=colour, marker=marker, markersize=4)[0]
    ticks = sorted({row[x] for row in rows})
    if ticks[0] > 0 and ticks[-1] >= 10 * ticks[0]:
        axes.set_xscale("log")
        axes.minorticks_off()
    if len(ticks) <= 12:
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set_xlabel(printable(short(x)))
    _scale(axes.yaxis, axes.axhline, measure)
    return series


def _dots(figure: Figure, axes: Axes, measure: Measure, rows: Rows) -> dict[str, Any]:
    """A line for each group and a colour for each setting, or the other way round, as far as the colours go."""
    splits = [
        (lambda row: row["group"], lambda row: row["setting"]),
        (
            lambda row: joined(setting(row, measure.varied[:-1]), row["group"]),
            lambda row: setting(row, measure.varied[-1:]),
        ),
    ]
    fitting = (
        (line, hue) for line, hue in splits if len(grouped(rows, line)) > 1 and len(grouped(rows, hue)) <= len(COLOURS)
    )
    line_of, hue_of = next(fitting, (lambda row: joined(row["setting"], row["group"]), lambda row: ""))
    lines, hues = list(grouped(rows, line_of)), grouped(rows, hue_of)
    series = {}
    for place, (name, dots) in enumerate(hues.items()):
        at = [lines.index(line_of(row)) + 0.7 * ((place + 0.5) / len(hues) - 0.5) for row in dots]
        mean, low, high = ([row[field] for row in dots] for field in ("mean", "low", "high"))
        axes.hlines(at, low, high, color=COLOURS[place], linewidth=1.2)
        series[name] = axes.plot(mean, at, MARKERS[place], color=COLOURS[place], markersize=4.5)[0]
    for place in range(1, len(lines), 2):
        axes.axhspan(place - 0.5, place + 0.5, color="#f6f6f6", zorder=0)
    names = [_wrapped(line) for line in lines]
    axes.set_yticks(range(len(lines)), names)
    axes.set_ylim(len(lines) - 0.5, -0.5)
    each = max(0.14 + 0.09 * len(hues), 0.08 + 0.15 * max(name.count("\n") + 1 for name in names))
    figure.set_figheight(0.5 + each * len(lines))
    _scale(axes.xaxis, axes.axvline, measure)
    return series


def _scale(axis: Any, rule: Any, measure: Measure) -> None:
    axis.set_major_formatter(FuncFormatter(lambda value, _: measure.number(value)))
    axis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10]))
    axis.grid(True)
    if measure.bounds == (0, math.inf):
        rule(0, color="#777777", linewidth=0.8)  # Or the last digits of equal amounts would fill the plot.
    if measure.mark is not None:
        rule(measure.mark, color="#777777", linewidth=0.8, linestyle="--")


def _wrapped(name: str) -> str:
    return textwrap.fill(printable(name), WIDTH, max_lines=3)
