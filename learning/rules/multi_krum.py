"""Multi-Krum (Blanchard et al., 2017): with f attackers among n, the mean of the n - f updates that Krum ranks best."""

from ..inputs import RoundInputs, Step
from .krum import most_central
from .robust import attackers, candidates


class MultiKrum:
    def combine(self, inputs: RoundInputs) -> Step:
        return most_central(inputs, len(candidates(inputs)) - attackers(inputs))
