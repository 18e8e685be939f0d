"""The mean of the clipped updates by records x trust, without suspects' and those that would do unusual damage."""

from statistics import median

from ..inputs import RoundInputs, Step
from ..standing import is_suspect, trust

# An update may do this multiple of the trusted peers' median damage, plus this share of the loss.
TIMES_USUAL, BEYOND = 8.0, 0.25


class Trust:
    def combine(self, inputs: RoundInputs) -> Step:
        trusts = [0.0 if is_suspect(standing) else trust(standing) for standing in inputs.standings]
        pairs, high = list(zip(trusts, inputs.readings, strict=True)), max(trusts) / 2
        most = TIMES_USUAL * median(abs(reading.damage) for share, reading in pairs if share >= high) + BEYOND
        kept = [share if reading.damage <= most else 0.0 for share, reading in pairs]
        weights = [size * share for size, share in zip(inputs.sizes, kept, strict=True)]
        return inputs.average(weights if any(weights) else inputs.sizes)
