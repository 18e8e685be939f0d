"""A baseline: every round pays the same part of the pool, shared by positive evidence, whatever the model gained."""

import math
from collections.abc import Sequence

from ..inputs import RoundInputs
from .payout import Booking, Merits, Payout


class FixedPot(Payout):
    def book(self, inputs: RoundInputs, merits: Merits) -> Booking:
        return share_pot(inputs, merits.evidence)


def share_pot(inputs: RoundInputs, claims: Sequence[float]) -> Booking:
    """A pot with no positive claim on it is spread over the later rounds.

    No score is negative, so the contract pays each in full, and runs that differ in their claims spend the same.
    """
    pay, spent = inputs.plan.pay, inputs.state.memory.notes.get("spent", 0.0)
    pot = max(0.0, pay.score_for(pay.pool_ether) - spent) / max(1, inputs.plan.training.rounds - inputs.number + 1)
    total = math.fsum(max(0.0, claim) for claim in claims)
    scores = [pot * (claim / total) if claim > 0 else 0.0 for claim in claims]
    return Booking(scores, notes={"spent": spent + math.fsum(scores)})
