"""A federation's whole history, rebuilt from its contract's events."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ..common import cid
from ..common.files import check_format
from .abi import Event
from .results import HALVING, Result

FORMAT = 1
NO_PRIVACY = 2**32 - 1
"""What a peer that trains without privacy states in place of its epsilon."""
ANSWERS = ("Submitted", "SatOut")


class Terms(NamedTuple):
    rounds: int
    deadline_s: int
    min_peers: int
    stake_wei: int
    reward_per_halving_wei: int
    leave_delay_s: int
    timeout_s: int

    def due_wei(self, rise: int) -> int:
        """The pay for a rise of a running score, if the pool can cover it."""
        return rise * self.reward_per_halving_wei // HALVING


@dataclass
class Member:
    address: str
    name: str
    records: int
    status: Literal["admitted", "active", "suspended", "left"] = "admitted"
    due_round: int = 0
    updates: int = 0
    submitted_round: int = 0
    epsilon: float | None = 0.0
    score: int = 0
    high_score: int = 0
    stake_wei: int = 0
    earned_wei: int = 0
    slashed_wei: int = 0
    unlock_at: int = 0
    """When the stake of a peer that left is free, in the chain's time."""


class Movement(NamedTuple):
    """Money that moved outside a round's result."""

    round: int
    kind: Literal["funded", "staked", "refunded", "withdrew pay", "withdrew stake"]
    account: str
    amount_wei: int
    transaction: str


@dataclass
class Round:
    number: int
    base: str
    """The CID of the model that the round starts from."""
    aggregators: tuple[str, ...]
    reader: str | None
    """The age recipient that the round's files are sealed to, if it is no longer the charter's."""
    away: dict[str, str]
    """The status of each peer that was suspended or had left."""
    block: int = 0
    """In which it was opened."""
    submissions: dict[str, str] = field(default_factory=dict)
    epsilons: dict[str, float | None] = field(default_factory=dict)
    """What each peer stated with its submission. None is no privacy."""
    sat_out: set[str] = field(default_factory=set)
    closed: bool = False
    votes: list[tuple[Result, bytes]] = field(default_factory=list)
    """Those that went through the chain, with signatures that nobody has checked."""
    scores: dict[str, int] = field(default_factory=dict)
    rises: dict[str, int] = field(default_factory=dict)
    """How far each running score rose above its previous high, which is what is paid for."""
    paid_wei: dict[str, int] = field(default_factory=dict)
    penalties: dict[str, bool] = field(default_factory=dict)
    burned_wei: dict[str, int] = field(default_factory=dict)
    funded_wei: int = 0
    result: Result | None = None
    signatures: tuple[bytes, ...] = ()
    transactions: dict[str, None] = field(default_factory=dict)
    finalized_by: str = ""
    """The transaction."""

    @property
    def answers(self) -> int:
        """It takes `min_peers` of these to close the round."""
        return len(self.submissions) + len(self.sat_out)


class History:
    def __init__(self, created: Event) -> None:
        values = created.values
        check_format("the contract", values["format"], FORMAT)
        self.owner: str = values["owner"]
        self.terms = Terms(*values["terms"])
        self.aggregators: tuple[str, ...] = values["aggregators"]
        self.readers: tuple[str, ...] = ()
        """The reader that each replacement of an aggregator brought."""
        self.replaced: set[str] = set()
        self.names: dict[str, str] = {}
        self.movements: list[Movement] = []
        self.closing = False
        self.deployment = created.transaction
        self.charter = cid.from_bytes(values["plan"])
        self.members: dict[str, Member] = {}
        self.rounds: list[Round] = []
        self.finalized: list[Round] = []
        self.ended: str | None = None
        """Why the federation ended, which is empty if it did every round."""
        self.pool_wei = self.first_pool_wei = self.refund_wei = self.withdrawn_wei = 0
        self.position = created.position
        self._first_model = cid.from_bytes(values["model"])
        self._forgotten = 0
        self._forgotten_epsilons: dict[str, float | None] = {}

    @property
    def quorum(self) -> int:
        return len(self.aggregators) // 2 + 1

    @property
    def current(self) -> Round | None:
        """The round in progress."""
        return self.rounds[-1] if self.rounds and self.rounds[-1].result is None and self.ended is None else None

    @property
    def awaited(self) -> list[Member]:
        """The peers that the open round waits for."""
        if (current := self.current) is None or current.closed:
            return []
        return [m for m in self.members.values() if m.due_round == current.number and m.status == "active"]

    def name(self, address: str) -> str:
        return member.name if (member := self.members.get(address)) else self.names.get(address, address)

    def model(self, number: int) -> str:
        """The CID of the model after a finalized round, or of the first model for 0."""
        result = self.rounds[number - 1].result if number else None
        return result.model if result else self._first_model

    def epsilons(self, number: int) -> dict[str, float | None]:
        """What each peer that had submitted by the end of a round had last stated."""
        stated = {}
        for peer, member in self.members.items():
            if 0 < member.submitted_round <= number:
                stated[peer] = member.epsilon
            elif member.submitted_round:
                earlier = (self.rounds[index].epsilons for index in reversed(range(self._forgotten, number)))
                if peer in (found := next((each for each in earlier if peer in each), self._forgotten_epsilons)):
                    stated[peer] = found[peer]
        return stated

    def epsilon(self, number: int) -> float | None:
        """The largest of those, or None if any peer trained without privacy."""
        stated = self.epsilons(number).values()
        return None if None in stated else max(filter(None, stated), default=0.0)

    def forget(self, number: int) -> None:
        """Drop what each peer sent and got up to a finalized round. The CIDs of its model and report stay."""
        for index in range(self._forgotten, number):
            each = self.finalized[index]
            assert each.result is not None
            self._forgotten_epsilons |= each.epsilons
            result = each.result.model_copy(update={"scores": (), "penalties": ()})
            bare = Round(each.number, each.base, each.aggregators, each.reader, {}, closed=True, result=result)
            self.rounds[index] = self.finalized[index] = bare
            self._forgotten = index + 1

    def take_answer(self, event: Event) -> None:
        """Unlike other events, answers may come late, twice and in any order."""
        values = event.values
        answered, member = self.rounds[values["round"] - 1], self.members[peer := values["peer"]]
        answered.transactions[event.transaction] = None
        member.due_round = max(member.due_round, answered.number + 1)
        if event.name == "SatOut":
            answered.sat_out.add(peer)
        elif peer not in answered.submissions:
            answered.submissions[peer] = cid.from_bytes(values["cid"])
            answered.epsilons[peer] = None if values["microEpsilon"] == NO_PRIVACY else values["microEpsilon"] / 1e6
            member.updates += 1
            if answered.number > member.submitted_round:
                member.submitted_round, member.epsilon = answered.number, answered.epsilons[peer]

    def apply(self, event: Event) -> None:
        """Take in the next event. One that was seen before changes nothing."""
        if event.position <= self.position:
            return
        self.position = event.position
        values = event.values
        match event.name:
            case "Submitted" | "SatOut":
                self.take_answer(event)
            case "Funded":
                self._note(event, "funded", values["sender"], values["amountWei"])
                self.pool_wei += values["amountWei"]
                if self.rounds:
                    self.rounds[-1].funded_wei += values["amountWei"]
                else:
                    self.first_pool_wei += values["amountWei"]
            case "Admitted":
                self.members[values["peer"]] = Member(values["peer"], values["name"], values["records"])
            case "Joined":
                member = self.members[values["peer"]]
                member.status, member.due_round = "active", values["dueRound"]
                member.stake_wei += values["addedStakeWei"]
                self._note(event, "staked", member.address, values["addedStakeWei"])
            case "Left":
                member = self.members[values["peer"]]
                member.status, member.unlock_at = "left", values["unlockAt"]
            case "Named":
                self.names[values["account"]] = values["name"]
            case "Replaced":
                # In this order, so that no other thread finds the new reader beside the old aggregator.
                self.aggregators = tuple(values["joining"] if a == values["leaving"] else a for a in self.aggregators)
                self.replaced.add(values["leaving"])
                self.readers += (values["reader"],)
            case "Closing":
                self.closing = True
            case "Approved" | "ReplacementQueued":
                pass
            case "Reinstated":
                self.members[values["peer"]].status = "admitted"
            case "RoundOpened":
                away: dict[str, str] = {
                    a: m.status for a, m in self.members.items() if m.status in ("suspended", "left")
                }
                base, reader = self.model(values["round"] - 1), self.readers[-1] if self.readers else None
                self.rounds.append(Round(values["round"], base, self.aggregators, reader, away, event.position[0]))
            case "Ended":
                self.ended = values["reason"]
                self.pool_wei -= values["refundWei"]
                self.refund_wei = values["refundWei"]
                self._note(event, "refunded", self.owner, self.refund_wei)
            case "Withdrawn":
                self.withdrawn_wei += values["payWei"]
                self._note(event, "withdrew pay", values["account"], values["payWei"])
                self._note(event, "withdrew stake", values["account"], values["stakeWei"])
                if member := self.members.get(values["account"]):
                    member.stake_wei -= values["stakeWei"]
            case _:
                self._apply_to_round(self.rounds[-1], event)

    def _note(self, event: Event, kind: Any, account: str, amount_wei: int) -> None:
        if amount_wei:
            self.movements.append(Movement(len(self.rounds), kind, account, amount_wei, event.transaction))

    def _apply_to_round(self, current: Round, event: Event) -> None:
        current.transactions[event.transaction] = None
        values = event.values
        match event.name:
            case "RoundClosed":
                current.closed = True
            case "Voted":
                with suppress(ValueError):  # The contract passes on whatever an aggregator gives it.
                    current.votes.append((Result.from_abi(*values["result"]), values["signature"]))
            case "Finalized":
                *_, scores, penalties = values["result"]
                self._pay(current, scores, values["paidWei"])
                self._penalise(current, penalties, values["burnedWei"])
                current.result = Result.from_abi(*values["result"])
                current.signatures, current.finalized_by = values["signatures"], event.transaction
                self.finalized.append(current)

    def _pay(self, current: Round, scores: Sequence[tuple[str, int]], amounts_wei: Sequence[int]) -> None:
        for (peer, score), paid_wei in zip(scores, amounts_wei, strict=True):
            member = self.members[peer]
            member.score += score
            rise = max(0, member.score - member.high_score)
            member.high_score += rise
            member.earned_wei += paid_wei
            current.scores[peer], current.rises[peer], current.paid_wei[peer] = score, rise, paid_wei
        self.pool_wei -= sum(amounts_wei)

    def _penalise(self, current: Round, penalties: Sequence[tuple[str, bool]], amounts_wei: Sequence[int]) -> None:
        for (peer, slash), burned_wei in zip(penalties, amounts_wei, strict=True):
            member = self.members[peer]
            member.status = "left" if member.status == "left" else "suspended"
            member.stake_wei -= burned_wei
            member.slashed_wei += burned_wei
            current.penalties[peer], current.burned_wei[peer] = slash, burned_wei
