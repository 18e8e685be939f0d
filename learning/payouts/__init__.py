"""Payouts: how a round's evidence and the public history become the scores and penalties that the contract books."""

from collections.abc import Callable

from .payout import Booking, Merits, Payout
from .progress import Progress

__all__ = ["PAYOUTS", "Booking", "Merits", "Payout"]

PAYOUTS: dict[str, Callable[[], Payout]] = {"progress": Progress}
