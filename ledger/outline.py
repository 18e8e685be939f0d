"""A history that has only those of the peers' answers that a question needs. Answers are nearly all of the events."""

from collections.abc import Sequence

from . import abi
from .contract import Contract
from .history import ANSWERS, History

PEERS = 500  # In one filter. Geth takes 1,000.


class Outline:
    """`history` has every round, score and payment. Who submitted what, or sat out, is there once it is filled in."""

    def __init__(self, contract: Contract, whole: History | None = None) -> None:
        """With a `whole` history, there is nothing left to read."""
        self._logs, self._whole = contract.logs, whole is not None
        if whole:
            self.history = whole
            return
        first, self._last = contract.first_block, self._logs.confirmed()
        self._check = self._logs.anchor(self._last)
        topics = [[abi.topic(name) for name in abi.EVENTS if name not in ANSWERS]]
        self.history = contract.history(lambda: self._logs.stream(first, self._last, topics))
        self._check()

    def fill(self, first: int, last: int, peers: Sequence[str] | None = None) -> None:
        """The answers to these rounds, from some peers or from all."""
        rounds, kinds = self.history.rounds, list(map(abi.topic, ANSWERS))
        if self._whole or (first := max(1, first)) > last:
            return
        filters: list[list] = [[kinds]]
        if peers is not None:
            padded = [f"0x{peer[2:].lower():0>64}" for peer in peers]
            filters = [[kinds, None, padded[start : start + PEERS]] for start in range(0, len(padded), PEERS)]
        blocks = rounds[first - 1].block, rounds[last].block if last < len(rounds) else self._last
        for topics in filters:
            for event in self._logs.stream(*blocks, topics):
                self.history.take_answer(event)
        self._check()

    def fill_latest(self, number: int) -> None:
        """All answers to a round, and each other peer's last submission before it."""
        self.fill(number, number)
        wanted, count = [member.address for member in self.history.members.values() if member.due_round], 1
        while number > 1 and not self._whole:
            found = {peer for each in self.history.rounds[number - 1 : number - 1 + count] for peer in each.submissions}
            if not (wanted := [peer for peer in wanted if peer not in found]):
                return
            count = min(2 * count, number - 1)
            self.fill(number - count, number - 1, wanted)
            number -= count

    def standing(self) -> History:
        """With the answers to the last two rounds, which say whom the federation waits for."""
        self.fill(len(self.history.rounds) - 1, len(self.history.rounds))
        return self.history
