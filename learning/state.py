"""What a round starts from. All of it comes from finalized rounds, and its size does not grow with their number."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from pydantic import Field
from torch import Tensor

from ..common.files import Data
from .likelihood import Fit, calibrate
from .validation import Pass, Validation
from .vectors import Vector

MAX_RANK = 16
RECENT = 3


class Standing(Data):
    """A peer's evidence so far, and the median peer's over the same rounds."""

    shown: float = 0.0
    usual: float = 0.0
    suspicion: float = 0.0
    """How much its latest updates worked against the model. It fades with each."""


class Memory(Data):
    anchors: list[int] = Field(default=[0])
    """The rounds whose models span what anyone can send without data. Round 0 is the first model."""
    first_loss: float | None = None
    best_loss: float | None = None
    standings: dict[str, Standing] = Field(default_factory=dict)
    notes: dict[str, float] = Field(default_factory=dict)
    """The payout's own."""

    def standing(self, peer: str) -> Standing:
        return self.standings.get(peer) or Standing()


@dataclass
class Model:
    vector: Vector
    validation: Validation

    @property
    def weights(self) -> Tensor:
        return self.vector[:]

    @cached_property
    def run(self) -> Pass:
        return self.validation.run(self.weights)

    @property
    def logits(self) -> Tensor:
        return self.run.logits

    @cached_property
    def fit(self) -> Fit:
        return calibrate(self.logits, self.validation.y)

    def moved(self, change: Tensor) -> "Model":
        return Model(self.weights + change, self.validation)


@dataclass(frozen=True)
class State:
    memory: Memory
    models: Mapping[int, Model]
    """The model after each anchor round."""
    moments: tuple[Vector, ...] = ()
    """Of the aggregators' optimiser."""

    @property
    def history(self) -> list[Model]:
        return [self.models[number] for number in self.memory.anchors]

    @property
    def base(self) -> Model:
        return self.models[self.memory.anchors[-1]]


@dataclass(frozen=True)
class Update:
    peer: str
    records: int
    vector: Vector
    bid: float = 0.0
    """The price that the peer asks for it, in ether."""

    @property
    def change(self) -> Tensor:
        """It may be read from disk each time."""
        return self.vector[:]


def anchors_after(anchors: list[int], number: int, size: int) -> list[int]:
    """Add a round to the anchors of a model with `size` weights.

    Their number stays well below `size`, or nothing would be left to pay for. Dropping an anchor merges two steps
    into one. The first steps are the largest and the last ones the freshest, so those in between go first.
    """
    kept = [*anchors, number]
    if len(kept) > max(RECENT + 1, min(MAX_RANK, size // 8)):
        inner = range(1, len(kept) - RECENT)
        del kept[min(inner, key=lambda i: (kept[i + 1] - kept[i - 1]) / min(kept[i], number - kept[i]))]
    return kept
