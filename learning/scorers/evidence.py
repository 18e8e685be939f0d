"""The default: how surely the new part of an update predicts the validation labels."""

from ..inputs import RoundInputs
from .scorer import Scorer


class Evidence(Scorer):
    convincing = 10.0  # Or else one lucky update would take a quiet round whole.

    def weigh(self, inputs: RoundInputs) -> list[float]:
        return list(inputs.tested)
