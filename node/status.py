"""Where a federation stands: who is up, who leads, and whom the round waits for."""

from dataclasses import dataclass
from typing import Literal

from ..ledger.history import History


@dataclass(frozen=True)
class Presence:
    name: str
    role: str
    up: bool
    joined: bool = True


@dataclass(frozen=True)
class Status:
    phase: Literal["setup", "open", "closed", "ended"]
    round: int
    finalized: int
    awaited: list[str]
    summary: str
    leader: str | None
    members: list[Presence]


def status(history: History | None, members: list[Presence], leader: str | None) -> Status:
    if history is None:
        absent = [member.name for member in members if member.role == "aggregator" and not member.joined]
        whom = f" ({', '.join(absent)})" * bool(absent)
        return Status(
            "setup", 0, 0, absent, f"waiting for aggregators to join{whom}, or for the owner's funds", leader, members
        )
    current, awaited = history.current, [member.name for member in history.awaited]
    phase = "ended" if history.ended is not None else "setup" if not current else "closed" if current.closed else "open"
    return Status(phase, len(history.rounds), len(history.finalized), awaited, summary(history), leader, members)


def summary(history: History) -> str:
    closing = history.closing and history.ended is None
    return _stage(history) + "; the owner has closed the federation, so this round is the last" * closing


def _stage(history: History) -> str:
    if history.ended is not None:
        return f"ended after {len(history.finalized)} rounds" + (f": {history.ended}" if history.ended else "")
    if (current := history.current) is None:
        joined = sum(member.status == "active" for member in history.members.values())
        return f"waiting for the start, with {joined} of {len(history.members)} admitted peers staked"
    if current.closed:
        return f"round {current.number}: waiting for the aggregators"
    if not (names := [member.name for member in history.awaited]):
        return f"round {current.number}: waiting for absent peers, with {len(current.submissions)} updates in"
    listed = ", ".join(names[:5]) + ", ..." * (len(names) > 5)
    return (
        f"round {current.number}: waiting for {len(names)} of {len(names) + len(current.submissions)} peers ({listed})"
    )
