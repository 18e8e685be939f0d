"""What a local run tells its caller, while it goes on and at its end."""

from dataclasses import dataclass
from typing import Literal, Protocol

from ..common.errors import FedledgerError
from ..node.documents import Report
from ..node.queries import PeerSummary, RoundSummary


class PlanRefused(FedledgerError):
    """A peer will not join, since the plan would take it past its privacy ceiling."""


@dataclass(frozen=True)
class LocalPeer(PeerSummary):
    behaviour: str
    epsilon_total: float | None
    """What its data set has spent in all runs. None is no bound."""


@dataclass(frozen=True)
class RunResult:
    accuracy: float | None
    """None for regression."""
    metrics: dict[str, float | None]
    measured_on: Literal["test", "validation"]
    """Test data is what the aggregators never saw."""
    first_round_done_s: float | None
    round_s: float | None
    total_s: float
    stopped: str | None
    """Why the federation ended before its last round, if it did."""
    home: str
    contract: str
    rounds: list[RoundSummary]
    peers: list[LocalPeer]


class Display(Protocol):
    def say(self, message: str) -> None: ...

    def round_done(self, report: Report, rounds: int, elapsed_s: float) -> None: ...
