"""What a peer has to work with in a round, and what it makes of that."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from ..labels import Labels
from ..policies import View
from ..records import Records
from ..weights import Network


@dataclass(frozen=True)
class Turn:
    """Updates are sealed, so the other peers' are not here. Draw random numbers from torch, which experiments seed."""

    view: View
    network: Network
    base: Tensor
    model: Callable[[int], Tensor]
    """The public weights after an earlier round, or the first ones for 0."""
    records: Records
    train: Callable[[Records], Tensor]
    """The plan's training, from `base`. With privacy on, give it each of the peer's records once at most."""
    labels: Callable[[], Labels]
    rank: int
    """Its place among the peers of its behaviour."""
    allies: Sequence[Callable[[], Records]]
    """The records of all that it colludes with, and its own."""
    stolen: Callable[[], Records] | None
    """The validation set, for a behaviour that `steals`."""
    memory: dict[str, Tensor]
    """Kept between rounds and across restarts."""

    def step(self, number: int) -> Tensor:
        """How far an earlier round moved the model."""
        return self.model(number) - self.model(number - 1)


@dataclass(frozen=True)
class Offer:
    change: Tensor
    records: int | None = None
    """What it claims. By default, the admitted number times the share that its policy chose."""
    bid: float | None = None
    """In ether. By default, its policy's."""


class Behaviour:
    """An honest peer. Every other overrides what it does differently."""

    kind: Literal["honest", "dataless", "poison", "other"] = "other"
    strength: float = 0.0
    """The one number that a plan may set."""
    most: float = 1000.0
    """The highest strength that makes sense."""
    trainings: int = 1
    """How often it may call `train` in a round. Its privacy budget is charged for that many."""
    answers: bool = True
    steals: bool = False
    colludes: bool = False
    """Whether all of its peers pool their records, and send one update."""
    identities: Literal["own", "copy", "split"] = "own"
    """Whether each of its peers has a data set, or all have one between them."""
    label_noise: float = 0.0

    def joins(self, view: View) -> bool:
        """False sits the round out, which costs no privacy."""
        return True

    def act(self, turn: Turn) -> Tensor | Offer:
        return turn.train(turn.records)

    def poisons(self, number: int, rounds: int) -> bool:
        """Whether a round's update is meant to harm."""
        return self.kind == "poison"

    def holds(self, usual: int) -> int:
        """How many records it is dealt."""
        return usual

    def states(self, held: int) -> int:
        """How many it tells the owner of."""
        return held

    @property
    def effort(self) -> float:
        """The share of its records that it works on, whatever it claims."""
        return 1.0
