"""A fixed pot, shared by reputation (Xu and Lyu, 2021): a moving average of a peer's signed share of the evidence."""

from ..inputs import RoundInputs
from .fixed_pot import share_pot
from .payout import Booking, Merits, Payout

PREFIX = "reputation of "


class Reputation(Payout):
    def book(self, inputs: RoundInputs, merits: Merits) -> Booking:
        decay, notes = inputs.plan.pay.reputation_decay, inputs.state.memory.notes
        held = {key: (1 - decay) * value for key, value in notes.items() if key.startswith(PREFIX)}
        keys = [PREFIX + update.peer for update in inputs.updates]
        for key, share, harmful in zip(keys, merits.shares, merits.harmful, strict=True):
            # A suspended peer that the owner reinstates starts afresh.
            held[key] = 0.0 if harmful else held.get(key, 0.0) + decay * max(-1.0, share)
        booking = share_pot(inputs, [held[key] for key in keys])
        return Booking(booking.scores, notes=booking.notes | held)
