"""A baseline: an update counts with the records that it claims, as in FedAvg (McMahan et al., 2017)."""

from ..inputs import RoundInputs
from .scorer import Scorer


class Size(Scorer):
    def weigh(self, inputs: RoundInputs) -> list[float]:
        return [float(update.records) for update in inputs.updates]
