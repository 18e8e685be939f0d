"""The mean of the clipped updates by records x sigmoid(q): a heuristic, with no paper behind it and no memory.

q = 20 x (validation accuracy - the median's) - 4 x |norm - median norm| / (norm + median norm) + 2 x cosine to the rest
"""

import math
from statistics import median

from ..inputs import RoundInputs, Step
from ..metrics import figures
from ..state import Update
from .cosine import cosines, norms

ACCURACY, SIZE, DIRECTION = 20.0, 4.0, 2.0


class Quality:
    def combine(self, inputs: RoundInputs) -> Step:
        accuracies, lengths = [_accuracy(inputs, update) for update in inputs.clipped], norms(inputs)
        usual_accuracy, usual_length = median(accuracies), median(lengths)
        qualities = (
            ACCURACY * (accuracy - usual_accuracy)
            - SIZE * abs(length - usual_length) / (length + usual_length or 1.0)
            + DIRECTION * cosine
            for accuracy, length, cosine in zip(accuracies, lengths, cosines(inputs, lengths), strict=True)
        )
        shares = inputs.agree("an update's quality", (1 / (1 + math.exp(-max(q, -20))) for q in qualities))
        return inputs.average([size * share for size, share in zip(inputs.sizes, shares, strict=True)])


def _accuracy(inputs: RoundInputs, update: Update) -> float:
    """Of the model with this update alone. For regression it is minus the error, in the labels' deviations."""
    y = inputs.base.validation.y
    found = figures(inputs.base.moved(update.change).logits, y)
    name, scale = ("rmse", -1 / (float(y.double().std()) or 1.0)) if y.is_floating_point() else ("accuracy", 1.0)
    return inputs.agree.one(f"an update's {name}", scale * found[name].value, abs(scale) * found[name].doubt)
