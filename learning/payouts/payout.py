"""What every payout takes and gives."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..inputs import RoundInputs


@dataclass(frozen=True)
class Merits:
    """What a round made of each update."""

    evidence: Sequence[float]
    shares: Sequence[float]
    """Of the round's evidence, and signed. The positive ones add up to at most 1."""
    weights: Sequence[float]
    harmful: Sequence[bool]
    """Whether the evidence against the peer is beyond doubt."""
    progress: float
    """The halvings of the loss that the round brought."""


@dataclass(frozen=True)
class Booking:
    scores: Sequence[float]
    """The contract pays `reward_per_halving` for each 1 by which a peer's sum of these passes its old high."""
    suspended: Sequence[bool] | None = None
    """By default, the harmful."""
    notes: dict[str, float] = field(default_factory=dict)
    """What the payout finds in `inputs.state.memory.notes` in the next round."""


class Payout:
    def favour(self, inputs: RoundInputs, evidence: Sequence[float]) -> list[float]:
        """What each update's data size is multiplied by, before the rule weighs it."""
        return [1.0] * len(evidence)

    def book(self, inputs: RoundInputs, merits: Merits) -> Booking:
        raise NotImplementedError
