"""Payouts: how a round's evidence and the public history become the scores and penalties that the contract books."""

from collections.abc import Callable

from .fixed_pot import FixedPot
from .negotiated import Negotiated
from .payout import Booking, Merits, Payout
from .progress import Progress
from .reputation import Reputation

__all__ = ["PAYOUTS", "Booking", "Merits", "Payout"]

PAYOUTS: dict[str, Callable[[], Payout]] = {
    "progress": Progress,
    "fixed-pot": FixedPot,
    "reputation": Reputation,
    "negotiated": Negotiated,
}
