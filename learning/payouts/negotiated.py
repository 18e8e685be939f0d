"""A reverse auction for evidence, within a budget for each round: the proportional-share mechanism (Singer, 2010).

Updates are bought in the order of their bid per unit of evidence, while each bid fits its share of the budget. All are
paid at one rate, the highest at which each would still have been bought. So a bid decides whether a peer sells, and
never at what price.
"""

import math
from collections.abc import Sequence

from ..inputs import RoundInputs
from .payout import Booking, Merits, Payout


class Negotiated(Payout):
    def favour(self, inputs: RoundInputs, evidence: Sequence[float]) -> list[float]:
        """Weight goes by evidence over the bid plus an even part of the budget, so a bid of 0 cannot take the model."""
        prices = _prices(inputs, evidence)
        if not any(prices):  # A model that stands still would end the federation.
            return super().favour(inputs, evidence)
        even = _budget(inputs) / len(prices)
        return [
            shown / (update.bid + even) / update.records if price else 0.0
            for update, shown, price in zip(inputs.updates, evidence, prices, strict=True)
        ]

    def book(self, inputs: RoundInputs, merits: Merits) -> Booking:
        return Booking([inputs.plan.pay.score_for(price) for price in _prices(inputs, merits.evidence)])


def auction(evidence: Sequence[float], bids: Sequence[float], budget: float) -> list[float]:
    """What each seller is paid: nothing, or at least its bid. A tie goes to the earlier one."""
    offers = sorted((bids[i] / shown, i) for i, shown in enumerate(evidence) if shown > 0)
    bought, total, rate = set(), 0.0, math.inf
    for asked, i in offers:
        if asked > (affordable := budget / (total + evidence[i])):
            rate = min(rate, asked)
            break
        bought.add(i)
        total, rate = total + evidence[i], affordable
    return [shown * rate if i in bought else 0.0 for i, shown in enumerate(evidence)]


def _prices(inputs: RoundInputs, evidence: Sequence[float]) -> list[float]:
    return auction(evidence, [update.bid for update in inputs.updates], _budget(inputs))


def _budget(inputs: RoundInputs) -> float:
    """What is not spent is not carried over, or a false bid could raise a later round's price."""
    return inputs.plan.pay.pool_ether / inputs.plan.training.rounds
