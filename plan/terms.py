"""The sections [aggregation], [pay] and [round]: what becomes of an update."""

from decimal import Decimal
from typing import Annotated, Literal

from pydantic import Field

from .section import MAX_PEERS, Section, named

WEI = 10**18

Ether = Annotated[Decimal, Field(ge=0, le=10**10, decimal_places=18)]


class Aggregation(Section):
    rule: Annotated[str, named("trust", "mean")] = "trust"
    scorer: Annotated[str, named("evidence")] = "evidence"
    codec: Literal["dense"] = "dense"
    optimiser: Literal["none", "adam"] = "none"
    lr: float = Field(default=0.01, gt=0, le=100)
    """Of the aggregators' optimiser."""


class Pay(Section):
    """Amounts are in ether, or whatever the chain calls its currency."""

    payout: Annotated[str, named("progress")] = "progress"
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
