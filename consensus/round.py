"""How one replica takes a closed round to `finalize`. There is no I/O here: it hears things, and says what to do next.

A vote is a replica's signature on a result that it has recomputed, and the first vote for a result is its proposal.
The contract takes the first result with a quorum of votes, so a replica may vote for more than one.

A quorum is enough, so only those who signed the last round are on duty and settle the next as soon as it closes.
A spare steps in when a proposal has waited a moment longer than it took to make, and is on duty from then on.

Votes travel in the Raft log, where the leader proposes. A leader can keep its seat and still stall or lie. So once
a replica has refused a proposal or run out of patience, votes also travel as chain events, and the replicas take
turns to propose. After a round that needed the chain they are wary, and give the leader only a moment more than they
took themselves. A round that it finishes within that moment restores their patience.
"""

from collections import Counter, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from math import inf
from typing import Generic, Literal, TypeVar

R = TypeVar("R", bound=Hashable)

KEPT_VOTES = 8  # For each replica, so that a liar cannot fill another's memory.
RESEND_S = 1.0
SPARE_WAIT_S = 0.25
WARY_WAIT_S = 0.5


@dataclass(frozen=True)
class Prepare:
    """Settle the round ahead of the proposal, so that checking one with the same numbers takes no time."""


@dataclass(frozen=True)
class Propose:
    """Settle the round, and report with `signed`."""


@dataclass(frozen=True)
class Verify(Generic[R]):
    """Recompute a result, and report with `signed` or `refused`."""

    result: R


@dataclass(frozen=True)
class Publish(Generic[R]):
    result: R
    signature: bytes
    through: Literal["raft", "chain"]


@dataclass(frozen=True)
class Finalize(Generic[R]):
    result: R
    signatures: dict[str, bytes]


class Ballot(Generic[R]):
    def __init__(
        self, me: str, replicas: Sequence[str], number: int, patience_s: float, on_duty: bool, wary: bool = False
    ) -> None:
        self._me = me
        self._on_duty = self._unprepared = on_duty
        self._wary = wary
        self._hurry_at = inf
        self._first_term: int | None = None
        self._verify_at: float | None = None
        self._patience_s = patience_s
        self._replicas = len(replicas)
        self._place = (replicas.index(me) + number) % len(replicas)
        self._votes: dict[str, deque[tuple[R, bytes]]] = {name: deque(maxlen=KEPT_VOTES) for name in replicas}
        self._closed_at: float | None = None
        self._proposed_turn: int | None = None
        self._refused_at: dict[R, float] = {}
        self._checks: Counter[str] = Counter()
        self._carried: Finalize[R] | None = None
        self._logged: dict[R, tuple[int, float]] = {}
        self._on_chain: set[R] = set()
        self._finalize_at: float | None = None

    def closed(self, now: float) -> None:
        if self._closed_at is None:
            self._closed_at = now

    def heard(self, signer: str, result: R, signature: bytes) -> None:
        """Take in a vote whose signature has been checked. It may come early, late or twice."""
        if signer in self._votes and signer not in self._signatures(result):
            self._votes[signer].append((result, signature))
            self._count(result, self._signatures(result))

    def signed(self, result: R, signature: bytes) -> None:
        self.heard(self._me, result, signature)

    def refused(self, result: R, now: float) -> None:
        """A refusal lapses, since its cause may be a file that had not arrived."""
        self._refused_at = {r: at for r, at in self._refused_at.items() if now - at < self._patience_s} | {result: now}

    def next(
        self, now: float, leading: bool, term: int
    ) -> Prepare | Propose | Verify[R] | Publish[R] | Finalize[R] | None:
        """What to do now. `term` is Raft's, or 0 while there is no leader."""
        if self._closed_at is None:
            return None
        if self._first_term is None:
            self._first_term = term
        turn = int((now - self._closed_at) / self._patience_s)
        if self._wary and not self._unprepared:
            self._hurry_at = min(self._hurry_at, now + WARY_WAIT_S)
        hurried = now >= self._hurry_at
        return (
            self._finalize(now, leading)
            or self._publish(now, term, impatient=turn > 0 or hurried or bool(self._refused_at))
            or self._propose(turn, opens=leading or (hurried and self._on_duty))
            or self._verify(now, 0.0 if leading else self._wait_s(now - self._closed_at, term))
            or self._prepare()
        )

    def _signatures(self, result: R) -> dict[str, bytes]:
        return {name: signature for name, votes in self._votes.items() for each, signature in votes if each == result}

    def _results(self) -> list[R]:
        """Those of the replicas that were checked least come first, so that a liar cannot keep the others busy."""
        return [result for name in sorted(self._votes, key=self._checks.__getitem__) for result, _ in self._votes[name]]

    def _count(self, result: R, signatures: dict[str, bytes]) -> None:
        """A quorum is kept apart from the votes, which a flood of others can push out."""
        if self._carried is None and len(signatures) > self._replicas // 2:
            self._carried = Finalize(result, dict(list(signatures.items())[: self._replicas // 2 + 1]))

    def _finalize(self, now: float, leading: bool) -> Finalize[R] | None:
        if self._carried is None:
            return None
        if self._finalize_at is None:  # Only one transaction can succeed, so the leader goes first.
            self._finalize_at = now if leading else now + RESEND_S * (1 + self._place)
        if now < self._finalize_at:
            return None
        self._finalize_at = now + RESEND_S * self._replicas
        return self._carried

    def _publish(self, now: float, term: int, impatient: bool) -> Publish[R] | None:
        for result, signature in self._votes[self._me]:
            logged_term, logged_at = self._logged.get(result, (0, now))
            if term and (term != logged_term or now - logged_at >= RESEND_S):
                self._logged[result] = term, now
                return Publish(result, signature, "raft")
            if impatient and result not in self._on_chain and self._carried is None:
                self._on_chain.add(result)
                return Publish(result, signature, "chain")
        return None

    def _propose(self, turn: int, opens: bool) -> Propose | None:
        if self._proposed_turn == turn or self._carried is not None:
            return None
        first = not self._votes[self._me] and (bool(self._refused_at) or (opens and not self._results()))
        if first or (turn > 0 and turn % self._replicas == self._place):
            self._proposed_turn = turn
            return Propose()
        return None

    def _wait_s(self, taken_s: float, term: int) -> float:
        """Time that went on an election, or on running out of patience, says nothing of how long settling takes."""
        if self._on_duty:
            return 0.0
        return SPARE_WAIT_S + (max(0.0, min(taken_s, self._patience_s - taken_s)) if term == self._first_term else 0.0)

    def _verify(self, now: float, wait_s: float) -> Verify[R] | None:
        if not self._results() or self._carried is not None:
            return None
        if self._verify_at is None:
            self._verify_at = now + wait_s
        for result in self._results() if now >= self._verify_at else ():
            signers = self._signatures(result)
            if now - self._refused_at.get(result, -inf) >= self._patience_s and self._me not in signers:
                self._checks.update(signers.keys())
                return Verify(result)
        return None

    def _prepare(self) -> Prepare | None:
        due, self._unprepared = self._unprepared and not self._results(), False
        return Prepare() if due else None
