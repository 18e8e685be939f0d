"""The typed federation.toml. It imports nothing heavy, so that a bad plan is refused at once."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from .common.files import Data

MAX_PEERS = 1000
WEI = 10**18

Count = Annotated[int, Field(ge=1, le=1_000_000)]
Ether = Annotated[Decimal, Field(ge=0, le=10**10, decimal_places=18)]
BehaviourName = Literal["noise", "flip-labels", "silent"]


class Section(Data):
    @field_validator("*", mode="before")
    @classmethod
    def _no_booleans(cls, value: Any) -> Any:
        if isinstance(value, bool):  # They would pass for 0 and 1.
            raise ValueError("it takes neither true nor false")
        return value


class Task(Section):
    name: Literal["digits", "fashion-mnist"] = "digits"
    model: Literal["linear", "mlp", "cnn"]


class Training(Section):
    rounds: int = Field(ge=1, le=10_000)
    steps: int = Field(ge=1, le=10_000)
    batch: Count
    lr: float = Field(gt=0)


class Privacy(Section):
    mode: Literal["record", "off"] = "record"
    epsilon: float = Field(default=4.0, ge=0.05, le=100)
    delta: float = Field(default=1e-5, ge=1e-10, le=1e-3)
    secure: Literal["off"] = "off"


class Aggregation(Section):
    rule: Literal["trust", "mean"] = "trust"
    scorer: Literal["evidence"] = "evidence"
    codec: Literal["dense"] = "dense"


class Pay(Section):
    """Amounts are in ether, or whatever the chain calls its currency."""

    payout: Literal["progress"] = "progress"
    reward_per_halving: Ether = Field(default=Decimal(10), le=10**9)
    pool: Ether | None = None
    stake: Ether = Decimal(1)
    leave_delay_s: int = Field(default=86_400, ge=0, le=365 * 86_400)
    timeout_s: int = Field(default=30 * 86_400, ge=1, le=365 * 86_400)

    @property
    def stake_wei(self) -> int:
        return int(self.stake * WEI)

    @property
    def pool_wei(self) -> int:
        """By default the pool covers any run, since none earns more than 6.7 halvings."""
        return int((7 * self.reward_per_halving if self.pool is None else self.pool) * WEI)


class Round(Section):
    deadline_s: int = Field(default=120, ge=1, le=30 * 86_400)
    min_peers: int = Field(default=2, ge=1, le=MAX_PEERS)
    tolerance: float = Field(default=1e-3, ge=1e-5, le=0.01)
    patience_s: float = Field(default=10, ge=0.5, le=86_400)


class Local(Section):
    """How `run` populates the federation. It is not part of the published plan."""

    peers: int = Field(ge=0, le=MAX_PEERS)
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


class Plan(Data):
    """What the owner publishes and every member works by."""

    task: Task
    training: Training
    privacy: Privacy
    aggregation: Aggregation
    pay: Pay
    round: Round


class LocalPlan(Plan):
    local: Local

    @property
    def published(self) -> Plan:
        return Plan(**{name: getattr(self, name) for name in Plan.model_fields})


@dataclass(frozen=True)
class Defaults:
    """What a built-in task uses where the plan is silent. The first model is the default one."""

    models: tuple[str, ...]
    peers: int
    private: dict[str, float]
    plain: dict[str, float]


DEFAULTS = {
    "digits": Defaults(
        models=("linear", "mlp"),
        peers=4,
        private={"rounds": 10, "steps": 4, "batch": 256, "lr": 2.0},
        plain={"rounds": 10, "steps": 10, "batch": 64, "lr": 0.2},
    ),
    "fashion-mnist": Defaults(
        models=("mlp", "cnn", "linear"),
        peers=10,
        private={"rounds": 20, "steps": 12, "batch": 512, "lr": 2.0},
        plain={"rounds": 20, "steps": 91, "batch": 64, "lr": 0.1},
    ),
}
