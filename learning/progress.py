"""The payout `progress`: a round is worth the halvings of the loss that it brought."""

import math
from collections.abc import Sequence

from .agreement import Agreement

FLOOR = 0.01  # Of the first loss. It caps a whole run at log2(101), under 6.7 halvings.
CONVINCING = 10.0  # A round with less evidence in all pays only in part, or one lucky update would take it whole.


def halvings(first_loss: float, best_loss: float, loss: float, agree: Agreement) -> float:
    if loss >= best_loss:
        return 0.0
    floor = FLOOR * first_loss
    return agree.one("the progress", math.log2((best_loss + floor) / (loss + floor)))


def scores(progress: float, evidence: Sequence[float]) -> list[float]:
    """Each peer's signed share of the progress."""
    total = max(CONVINCING, math.fsum(max(0.0, shown) for shown in evidence))
    return [progress * shown / total for shown in evidence]
