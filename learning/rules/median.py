"""The coordinate-wise median (Yin et al., 2018). Of an even number of values it is the mean of the middle two."""

from ..inputs import RoundInputs, Step
from .robust import candidates
from .trimmed_mean import trim


class Median:
    def combine(self, inputs: RoundInputs) -> Step:
        return trim(inputs, (len(candidates(inputs)) - 1) // 2)
