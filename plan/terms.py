"""The sections [aggregation], [pay] and [round]: what becomes of an update."""

from collections.abc import Iterator
from decimal import Decimal
from typing import Annotated, Literal

from pydantic import Field, ValidationInfo, field_validator

from .section import MAX_PEERS, Section, named

WEI = 10**18
MAX_EXACT = 12  # Peers under the scorer `shapley`, which takes a pass over the validation set for each coalition.
MAX_REWARDS = 10**9  # In a pool that is paid out by the round. The contract's scores could not count many more.

COUNTING = "trimmed-mean", "krum", "multi-krum"
"""The rules that assume a number of attackers."""
BY_THE_ROUND = "fixed-pot", "reputation", "negotiated"
"""The payouts that spread the pool over the rounds."""

Ether = Annotated[Decimal, Field(ge=0, le=10**10, decimal_places=18)]


class Aggregation(Section):
    rule: Annotated[str, named("trust", "mean", "median", *COUNTING, "cosine", "quality")] = "trust"
    scorer: Annotated[str, named("evidence", "equal", "size", "leave-one-out", "shapley", "gtg")] = "evidence"
    attackers: int | None = Field(default=None, ge=0, lt=MAX_PEERS // 2)
    """By default, a third of each round's updates."""
    min_cosine: float = Field(default=0.0, ge=-1, le=1)
    codec: Annotated[str, named("dense", "top-k", "int8", "sign")] = "dense"
    keep: float = Field(default=0.05, gt=0, lt=0.5)
    """The share of each tensor that top-k sends. Half would be as large as the whole."""
    error_feedback: bool = True
    """Whether top-k and sign carry what an update lost into the next."""
    optimiser: Literal["none", "adam"] = "none"
    lr: float = Field(default=0.01, gt=0, le=100)
    """Of the aggregators' optimiser."""

    @property
    def most_peers(self) -> int:
        return MAX_EXACT if self.scorer == "shapley" else MAX_PEERS

    def conflicts(self, peers: int) -> Iterator[str]:
        """What is impossible with this many peers."""
        if self.scorer == "shapley" and peers > MAX_EXACT:
            yield f'[aggregation] scorer = "shapley" takes at most {MAX_EXACT} peers, not {peers}. Use "gtg".'
        if self.rule in COUNTING and self.attackers and 2 * self.attackers >= peers:
            yield (
                f"[aggregation] attackers = {self.attackers} is not under half of the {peers} peers, which "
                f"{self.rule} needs. Use at most {(peers - 1) // 2}."
            )


class Pay(Section):
    """Amounts are in ether, or whatever the chain calls its currency."""

    payout: Annotated[str, named("progress", *BY_THE_ROUND)] = "progress"
    reward_per_halving: Ether = Field(default=Decimal(10), le=10**9)
    pool: Ether | None = None
    stake: Ether = Decimal(1)
    reputation_decay: float = Field(default=0.2, gt=0, le=1)
    """The share of a reputation that each round replaces."""
    leave_delay_s: int = Field(default=86_400, ge=0, le=365 * 86_400)
    timeout_s: int = Field(default=30 * 86_400, ge=1, le=365 * 86_400)

    @field_validator("pool")
    @classmethod
    def _can_be_booked(cls, pool: Decimal | None, info: ValidationInfo) -> Decimal | None:
        payout, reward = info.data.get("payout"), info.data.get("reward_per_halving")
        if pool and reward is not None and payout in BY_THE_ROUND and pool > MAX_REWARDS * reward:
            raise ValueError(
                f"{payout} books pay in units of reward_per_halving, so raise that to a billionth of the pool or more"
            )
        return pool

    @property
    def stake_wei(self) -> int:
        return int(self.stake * WEI)

    @property
    def pool_wei(self) -> int:
        """The default covers any run: none earns more than 6.7 halvings, and the other payouts share out the pool."""
        return int((7 * self.reward_per_halving if self.pool is None else self.pool) * WEI)

    @property
    def pool_ether(self) -> float:
        return self.pool_wei / WEI

    def score_for(self, ether: float) -> float:
        """The score for which the contract pays this much."""
        return ether / float(self.reward_per_halving) if self.reward_per_halving else 0.0


class Round(Section):
    deadline_s: int = Field(default=120, ge=1, le=30 * 86_400)
    min_peers: int = Field(default=2, ge=1, le=MAX_PEERS)
    tolerance: float = Field(default=1e-3, ge=1e-5, le=0.01)
    patience_s: float = Field(default=10, ge=0.5, le=86_400)
    keep_updates: int | None = Field(default=None, ge=1, le=10**6)
    """Updates are deleted once this many later rounds are finalized. By default none is."""
