"""How well a model's outputs match the labels."""

from typing import NamedTuple

import torch
from torch import Tensor

FALSE_ALARMS = 0.01
CLOSE = 1e-3  # Outputs that differ by less than this share of their size may swap places on another machine.


class Figure(NamedTuple):
    value: float
    doubt: float
    """How far the last bits of the outputs could move it."""


def columns(outputs: Tensor, y: Tensor) -> Tensor:
    """Outputs in float64, with a row for each class or predicted number. A single logit becomes two classes."""
    rows = outputs.reshape(len(outputs), -1).T.contiguous().double()
    return rows if y.is_floating_point() or len(rows) > 1 else torch.cat([torch.zeros_like(rows), rows])


def measure(outputs: Tensor, y: Tensor) -> dict[str, float]:
    """`mae` and `rmse`; or `accuracy` and `f1`, and for two classes `auc`, `recall` and `recall_at_1pct` too."""
    return {name: figure.value for name, figure in figures(columns(outputs, y), y).items()}


def figures(rows: Tensor, y: Tensor) -> dict[str, Figure]:
    if y.is_floating_point():
        errors = rows - y.reshape(len(y), -1).T
        doubt = 1e-5 * float(rows.abs().mean())
        return {
            "mae": Figure(float(errors.abs().mean()), doubt),
            "rmse": Figure(float(errors.square().mean()) ** 0.5, doubt),
        }
    top = rows.topk(2, dim=0)
    margin = CLOSE * float(top.values.abs().mean())
    predicted, close = rows.argmax(0), int((top.values[0] - top.values[1] <= margin).sum())
    hits, said, had = (part.bincount(minlength=len(rows)).double() for part in (y[predicted == y], predicted, y))
    f1, doubt = 2 * hits / (said + had).clamp(min=1), 2 * close / int(had[had > 0].min())
    found = {"accuracy": Figure(float(hits.sum()) / len(y), close / len(y))}
    if len(rows) > 2 or not had.all():
        return found | {"f1": Figure(float(f1[had > 0].mean()), doubt)}
    found |= {"f1": Figure(float(f1[1]), doubt), "recall": Figure(float(hits[1] / had[1]), doubt)}
    return found | _ranking(rows[1] - rows[0], y, margin)


def _ranking(scores: Tensor, y: Tensor, margin: float) -> dict[str, Figure]:
    negatives = scores[y == 0].sort().values

    def at(positives: Tensor) -> tuple[float, float]:
        below, up_to = (torch.searchsorted(negatives, positives, right=right).double() for right in (False, True))
        caught = len(negatives) - below <= FALSE_ALARMS * len(negatives)
        return float((below + up_to).mean()) / 2 / len(negatives), float(caught.double().mean())

    low, middle, high = (at(scores[y == 1] + shift) for shift in (-margin, 0, margin))
    return {name: Figure(middle[i], high[i] - low[i]) for i, name in enumerate(("auc", "recall_at_1pct"))}
