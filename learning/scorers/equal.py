"""A baseline: every usable update counts the same, whatever it holds."""

from ..inputs import RoundInputs
from .scorer import Scorer


class Equal(Scorer):
    def weigh(self, inputs: RoundInputs) -> list[float]:
        return [1.0] * len(inputs.updates)
