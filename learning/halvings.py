"""A round's progress, in halvings of the validation loss."""

import math

from .agreement import Agreement

FLOOR = 0.01  # Of the first loss. It caps a whole run at log2(101), under 6.7 halvings.


def halvings(first_loss: float, best_loss: float, loss: float, agree: Agreement) -> float:
    if loss >= best_loss:
        return 0.0
    floor = FLOOR * first_loss
    return agree.one("the progress", math.log2((best_loss + floor) / (loss + floor)))
