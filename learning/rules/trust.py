"""The mean of the clipped updates by records x sigmoid(evidence so far), without those that do clear harm."""

import math

from ..inputs import RoundInputs, Step
from ..state import Standing

CREDIT = 10.0  # Evidence that every peer is lent, so that a newcomer starts trusted.
DOUBT = 0.35  # A peer with this share of the median peer's evidence gets half of its weight.
HARM = 0.01  # An update is left out when the loss without it is lower by this share, plus two standard errors.
SUSPECTS = 3


class Trust:
    def combine(self, inputs: RoundInputs) -> Step:
        trust = inputs.agree("a peer's trust", map(_trust, inputs.standings))
        step = inputs.average([size * share for size, share in zip(inputs.sizes, trust, strict=True)])
        for _ in range((len(trust) - 1) // 2):  # A majority is always left.
            if (better := _without_worst(inputs, step)) is None:
                break
            step = better
        return step


def _trust(standing: Standing) -> float:
    q = 20 * ((CREDIT + standing.shown) / (CREDIT + standing.usual) - DOUBT)
    return 1 / (1 + math.exp(-max(q, -20)))


def _without_worst(inputs: RoundInputs, step: Step) -> Step | None:
    """The step without the update that does the clearest harm, if one does any.

    The loss is close to convex, so its gradient bounds what leaving out each update could gain. Only the few that
    could gain enough cost a pass over the validation set.
    """
    agree, updates = inputs.agree, inputs.clipped
    fit, weights, gradient = step.model.fit, step.weights, step.model.gradient().double()
    loss = agree.one("the loss before screening", fit.loss, slack=1e-6)
    slack = 1e-3 * loss + 1e-6
    slopes = agree("an update's slope", (float(gradient @ update.change.double()) for update in updates), slack)
    mean = math.fsum(weight * slope for weight, slope in zip(weights, slopes, strict=True))
    hopes = {i: weight * (slopes[i] - mean) / (1 - weight) for i, weight in enumerate(weights) if 0 < weight < 1}
    suspects = sorted((i for i in hopes if hopes[i] > HARM * loss), key=lambda i: -hopes[i])[:SUSPECTS]

    trials = [inputs.average([*weights[:i], 0.0, *weights[i + 1 :]]) for i in suspects]
    gains = (fit.losses - trial.model.fit.losses for trial in trials)
    sure = agree("an update's harm", (float(g.mean() - 2 * g.std() / len(g) ** 0.5) for g in gains), slack)
    return trials[sure.index(max(sure))] if sure and max(sure) > HARM * loss else None
