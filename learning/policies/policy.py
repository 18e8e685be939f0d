"""What a peer knows when a round opens, and what it decides."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from random import Random
from typing import Protocol


@dataclass(frozen=True)
class Published:
    """What the ledger says of one of the peer's updates. Amounts here are in ether."""

    round: int
    records: int
    bid: float
    evidence: float
    weight: float
    pay: float


@dataclass(frozen=True)
class Past(Published):
    share: float
    """Of its records, which it used."""
    cost: float
    gas: float

    @property
    def profit(self) -> float:
        return self.pay - self.cost - self.gas


@dataclass(frozen=True)
class View:
    number: int
    rounds: int
    price: Callable[[float], float]
    """What a round with this share of its records must pay to be worth its while."""
    random: Random
    """The same whenever this peer is asked about this round."""
    recall: Callable[[], Sequence[Past]]

    @cached_property
    def past(self) -> Sequence[Past]:
        """The finalized rounds in which the peer sent an update."""
        return self.recall()

    @property
    def elapsed(self) -> float:
        """The share of the rounds that is over."""
        return (self.number - 1) / self.rounds


@dataclass(frozen=True)
class Decision:
    share: float = 1.0
    """Of its records, above 0 and at most 1."""
    bid: float = 0.0


class Policy(Protocol):
    def decide(self, view: View) -> Decision | None:
        """None sits the round out. It is a function of the view alone, so that a restart changes nothing."""
        ...
