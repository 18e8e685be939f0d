"""The default: how surely the new part of an update predicts the validation labels."""

from statistics import median

from .. import twins
from ..inputs import RoundInputs
from ..standing import is_suspect, trust
from .scorer import Scorer

BY_SIZE = 0.2  # The test cannot tell much data from enough, so ten times the records count 10 ** 0.2 = 1.6 times.


class Evidence(Scorer):
    convincing = 5.0  # Or else one lucky update would take a quiet round whole.

    def weigh(self, inputs: RoundInputs) -> list[float]:
        agree, updates, before = inputs.agree, inputs.updates, inputs.state.memory.standing
        usual = median(update.records for update in updates)
        sizes = agree("the worth of an update's records", ((update.records / usual) ** BY_SIZE for update in updates))
        copies = agree("an update's twins", twins.count(inputs.clipped, inputs.base.validation.network.trained), 0.01)
        shown = []
        for i, update in enumerate(updates):
            value = inputs.readings[i].evidence * sizes[i]
            if value > 0:
                value *= 0.0 if is_suspect(inputs.standings[i]) else trust(before(update.peer)) / copies[i]
            shown.append(round(value, 3))
        return shown
