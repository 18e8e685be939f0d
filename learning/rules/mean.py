"""FedAvg (McMahan et al., 2017): the mean of the updates by number of records, with no defence."""

from ..inputs import RoundInputs, Step


class Mean:
    def combine(self, inputs: RoundInputs) -> Step:
        return inputs.average(inputs.sizes, inputs.updates)
