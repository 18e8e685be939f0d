"""The exact Shapley value (Shapley, 1953) of each round's updates: the federated one of Wang et al., 2020."""

import math
from collections.abc import Sequence

from ...plan.terms import MAX_EXACT
from .game import Game
from .gtg import Gtg


class Shapley(Gtg):
    def values(self, game: Game) -> list[float]:
        if game.players > MAX_EXACT:  # The contract admits any number, and a round that is refused would never end.
            return super().values(game)
        return shapley_values([game.worth(coalition) for coalition in range(game.everyone + 1)])


def shapley_values(worths: Sequence[float]) -> list[float]:
    """Each of n players' mean marginal worth over all orders. Bit i of an index into the 2^n worths is player i."""
    players = len(worths).bit_length() - 1
    if len(worths).bit_count() != 1:
        raise ValueError(f"it takes a worth for each coalition, the empty one too, and {len(worths)} is no power of 2")
    return [
        math.fsum(
            (worths[others | 1 << i] - worths[others]) / (players * math.comb(players - 1, others.bit_count()))
            for others in range(len(worths))
            if not others >> i & 1
        )
        for i in range(players)
    ]
