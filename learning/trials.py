"""Runs each update over the validation set: whole, and without the part that anyone could have sent."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .span import Span
from .state import Model, State, Update
from .validation import Mix, Pass
from .vectors import BLOCK, dot, norm, slices, stacked


class Trial(NamedTuple):
    whole: Tensor
    """The change of the logits."""
    new: Tensor
    """The same for the new part alone."""
    aim: float
    """How far the new part points along the gradient's new part, in standard deviations of a random direction."""


def trials(state: State, updates: Sequence[Update], residual: Tensor) -> Iterator[Trial]:
    """The gradient is that of a function whose gradient in the base's logits is `residual`."""
    base, validation, vectors = state.base, state.base.validation, [update.vector for update in updates]
    trained = validation.network.trained  # Running statistics, which follow, are taken as they come.
    models, others = state.history, [Model(moment, validation) for moment in state.moments[:1]]
    span = Span([model.vector for model in models], [other.vector for other in others], trained)
    best = validation.pull_back(base.weights, residual)[:trained]
    parts = span.parts([*vectors, best])
    span.remove(best[None], parts[-1:])
    unit = trained**0.5 / (norm(best) + 1e-30)

    weights = torch.empty(len(base.vector))

    def run(change: Tensor, mix: Mix | None = None) -> Pass:
        for part in slices(len(weights)):
            torch.add(base.vector[part], change[part], out=weights[part])
        return validation.run(weights, mix)

    kept = sum(tensor.numel() for tensor in base.run if tensor is not None)
    for some in slices(len(vectors), max(1, 2 * BLOCK // (len(base.vector) + kept))):
        rows = stacked(vectors[some])
        sizes, wholes = [norm(row[:trained]) for row in rows], [run(row) for row in rows]
        span.remove(rows, parts[some])
        mixed = _mixed(wholes, models, others, parts[some])
        for row, size, whole, mix in zip(rows, sizes, wholes, mixed, strict=True):
            # The floor keeps what rounding leaves of a replayed step from having a direction.
            aim = unit * dot(best, row[:trained]) / (norm(row[:trained]) + 0.01 * size + 1e-30)
            yield Trial(whole.logits - base.logits, run(row, mix).logits - base.logits, aim)


def _mixed(passes: Sequence[Pass], models: Sequence[Model], others: Sequence[Model], parts: Tensor) -> list[Mix | None]:
    """The product that each pass would have had without its parts of the span."""
    if passes[0].product is None:
        return [None] * len(passes)
    own, earlier, moments = (
        [each.product for each in side if each.product is not None]
        for side in (passes, (model.run for model in models), (other.run for other in others))
    )
    return [Mix(row, earlier[-1]) for row in Span(earlier, moments, len(own[0])).remove(stacked(own), parts)]
