"""A round as a cooperative game: a coalition is worth the validation loss that the mean of its updates removes."""

from collections.abc import Sequence

import torch

from ..inputs import RoundInputs
from ..vectors import slices
from .scorer import Scorer

TOP, STEP = 10.0, 0.5  # Evidence is public, and any finer would let a peer probe the validation set.
QUIET = 0.01  # A value under this share of the loss, over the number of updates, never reaches the top.


class Game:
    """A coalition is a number whose bit i is set if it holds update i."""

    def __init__(self, inputs: RoundInputs) -> None:
        self.inputs, self.players = inputs, len(inputs.updates)
        self.everyone = 2**self.players - 1
        self.loss = inputs.agree.one("the loss before scoring", inputs.base.fit.loss, slack=1e-6)
        self._worths = {0: 0.0}
        self._summed, self._records = 0, 0
        self._sum = torch.zeros(len(inputs.base.vector), dtype=torch.float64)

    def worth(self, coalition: int) -> float:
        """An agreed number. The gain is agreed and not the loss, whose tolerance would be larger than most gains."""
        if coalition not in self._worths:
            base = self.inputs.base
            gain = base.fit.loss - base.moved(self._mean(coalition)).fit.loss
            self._worths[coalition] = self.inputs.agree.one("a coalition's worth", gain, 1e-4 * self.loss + 2e-6)
        return self._worths[coalition]

    def _mean(self, coalition: int) -> torch.Tensor:
        """Of the clipped updates, by records. Only those in which it differs from the last coalition are touched."""
        while differing := coalition ^ self._summed:
            i = differing.bit_length() - 1
            update = self.inputs.clipped[i]
            records = update.records if coalition >> i & 1 else -update.records
            for part in slices(len(self._sum)):
                self._sum[part].add_(update.vector[part], alpha=records)
            self._summed, self._records = self._summed ^ 1 << i, self._records + records
        return (self._sum / self._records).float()


class GameScorer(Scorer):
    """Publishes each player's value on a coarse scale, on which the round's best is `TOP`."""

    convincing = TOP

    def values(self, game: Game) -> Sequence[float]:
        raise NotImplementedError

    def weigh(self, inputs: RoundInputs) -> list[float]:
        values = self.values(game := Game(inputs))
        best = max(*values, QUIET * game.loss / game.players, 1e-12)
        return [STEP * round(max(-1.0, value / best) * TOP / STEP) for value in values]
