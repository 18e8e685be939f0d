"""The section [local]: who takes part in a run or an experiment on one machine."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from .section import MAX_PEERS, Section, named

BehaviourName = Annotated[str, named("noise", "flip-labels", "silent")]


class Local(Section):
    """How `run` populates the federation. It is not part of the published plan."""

    peers: int = Field(ge=0, le=MAX_PEERS)
    data: list[str] = Field(default_factory=list, max_length=MAX_PEERS)
    """A file for each honest peer."""
    behaviours: dict[BehaviourName, Annotated[int, Field(ge=0, le=MAX_PEERS)]] = Field(default_factory=dict)
    split: str = "iid"
    seed: int = Field(default=0, ge=0, lt=2**63)
    replicas: Literal[3, 5] = 3
    ceiling: float | None = Field(default=None, gt=0)

    @field_validator("split")
    @classmethod
    def _known_split(cls, split: str) -> str:
        if split != "iid" and not 0.001 <= _alpha(split) <= 1e6:
            raise ValueError('it should be "iid", or "dirichlet:0.5" with any number from 0.001 up')
        return split

    @property
    def alpha(self) -> float | None:
        """The Dirichlet concentration of each peer's labels, or None for an even split."""
        return None if self.split == "iid" else _alpha(self.split)

    @property
    def cast(self) -> list[str]:
        """Each peer's behaviour, in the plan's order."""
        return ["honest"] * self.peers + [name for name, count in self.behaviours.items() for _ in range(count)]


def _alpha(split: str) -> float:
    kind, _, number = split.partition(":")
    try:
        return float(number) if kind == "dirichlet" else 0.0
    except ValueError:
        return 0.0
