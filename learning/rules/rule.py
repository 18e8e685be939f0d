"""What every aggregation rule takes and gives."""

from typing import Protocol

from ..inputs import RoundInputs, Step


class Rule(Protocol):
    def combine(self, inputs: RoundInputs) -> Step: ...
