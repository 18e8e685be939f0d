"""The default: a round is worth the halvings of the loss that it brought, shared by evidence."""

from ..inputs import RoundInputs
from .payout import Booking, Merits, Payout


class Progress(Payout):
    def book(self, inputs: RoundInputs, merits: Merits) -> Booking:
        return Booking([merits.progress * share for share in merits.shares])
