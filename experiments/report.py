"""The report: one HTML file that needs nothing else."""

import base64
import json
from importlib.resources import files
from typing import TYPE_CHECKING

from jinja2 import Environment, StrictUndefined

from .measure import Measure
from .plots import plot

if TYPE_CHECKING:
    from .results import Results

MAX_ROWS = 300


def render(results: "Results") -> str:
    template = (files("fedledger.experiments") / "report.html.jinja").read_text(encoding="utf-8")
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    leading = {measure.name for measure in results.leading}
    return environment.from_string(template).render(
        results=results,
        settings=results.sweep.settings,
        others=[measure for measure in results.measures if measure.name not in leading],
        failures=results.failures.to_dict("records"),
        stopped=[row for row in results.runs.to_dict("records") if row["stopped"]],
        values={key: list(dict.fromkeys(run.labels[key] for run in results.sweep.runs)) for key in results.sweep.keys},
        seeds=list(dict.fromkeys(run.plan.local.seed for run in results.sweep.runs)),
        plan=json.dumps(results.settings["cells"][0]["plan"], indent=2, ensure_ascii=False),
        picture=_picture,
        max_rows=MAX_ROWS,
    )


def _picture(measure: Measure) -> str | None:
    """As an image, in which a browser runs and fetches nothing."""
    svg = plot(measure)
    return f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}" if svg else None
