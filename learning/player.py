"""One peer's policy and behaviour, round by round. It knows no chain, so a bare loop around `settle` can drive it."""

import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import count
from random import Random

import torch
from torch import Tensor

from ..common.code import choose
from ..common.errors import BadInput
from ..plan import LocalPlan
from .behaviours import Behaviour, Offer, Turn
from .labels import Labels
from .policies import POLICIES, Decision, Past, Policy, Published, View
from .population import Loader, Seat, behaviour_of, sample, seats
from .records import Records, size_of
from .tasks import Task
from .weights import Network

__all__ = ["Player", "Published", "Sent", "players"]

ROUND_GAS = 40_000  # What a policy reckons with. The real figure varies with a file's hash, and runs would not repeat.
MAX_BID = 1e9
IDLE = "fedledger: idle rounds"

Models = Callable[[int], Tensor]
Train = Callable[[Records, bytes | None], Tensor]
"""Trains from the round's base. The key is that of its `Randomness`."""


@dataclass(frozen=True)
class Sent:
    change: Tensor
    records: int
    bid: float


@dataclass
class Team:
    """Those who collude. Members in one process work their update out once."""

    records: Sequence[Loader]
    latest: tuple[int, Tensor, Tensor | Offer] | None = None


@dataclass(eq=False)
class Player:
    seat: Seat
    behaviour: Behaviour
    policy: Policy
    network: Network
    rounds: int
    validation: Loader
    gas: float = 0.0
    """What it reckons that a round's transaction costs, in ether."""
    draw: int = 0
    """Seeds its choices, which are public."""
    seed: int | None = None
    """Seeds its noise too, which voids its privacy. It is for experiments."""
    team: Team | None = None
    memory: dict[str, Tensor] = field(default_factory=dict)
    idle: set[int] = field(default_factory=set)
    """The rounds in which it could have trained, and made its update without. They cost it only gas."""

    def kept(self) -> dict[str, Tensor]:
        """What `restore` needs after a restart."""
        idle = {IDLE: torch.tensor(sorted(self.idle))} if self.idle else {}
        return {name: value.contiguous().clone() for name, value in self.memory.items()} | idle

    def restore(self, kept: dict[str, Tensor]) -> None:
        self.idle, self.memory = set(kept.pop(IDLE, torch.empty(0)).tolist()), kept

    @cached_property
    def records(self) -> Records:
        return self.seat.records()

    def play(
        self, number: int, model: Models, published: Callable[[], Sequence[Published]], train: Train
    ) -> Sent | None:
        view = self.view(number, published)
        decision = self.decide(view)
        return decision and self.act(view, decision, model, train)

    def view(self, number: int, published: Callable[[], Sequence[Published]]) -> View:
        random = Random(f"{self.draw} {self.seat.place} {number}")
        return View(number, self.rounds, self._price, random, lambda: self.past(published()))

    def past(self, published: Sequence[Published]) -> list[Past]:
        shares = [min(1.0, line.records / self.seat.size) or 1.0 for line in published]  # An unusable update has none.
        return [
            Past(**vars(line), share=share, cost=0.0 if line.round in self.idle else self._cost(share), gas=self.gas)
            for line, share in zip(published, shares, strict=True)
        ]

    def decide(self, view: View) -> Decision | None:
        """It sees no records, so it costs no privacy."""
        decision = self.policy.decide(view) if self.behaviour.joins(view) else None
        if decision is not None and not (isinstance(decision, Decision) and 0 < decision.share <= 1):
            raise BadInput(f"{self.seat.policy} should give None, or a Decision with a share above 0 and at most 1.")
        return decision

    def act(self, view: View, decision: Decision, model: Models, train: Train) -> Sent:
        base, team = model(view.number - 1), self.team
        if team and team.latest and team.latest[0] == view.number and torch.equal(team.latest[1], base):
            made = team.latest[2]
        else:
            made = self._make(view, decision.share, base, model, train)
            if team:
                team.latest = view.number, base, made
        offer = made if isinstance(made, Offer) else Offer(made)
        records = max(1, round(decision.share * self.seat.size)) if offer.records is None else offer.records
        bid = decision.bid if offer.bid is None else offer.bid
        if not isinstance(offer.change, Tensor) or offer.change.shape != base.shape:
            got = list(offer.change.shape) if isinstance(offer.change, Tensor) else type(offer.change).__name__
            raise BadInput(
                f"{self.seat.behaviour} should give a tensor of the shape of turn.base, {list(base.shape)}, "
                f"or an Offer of one, and gave {got}."
            )
        if not (isinstance(records, int) and records >= 1 and 0 <= bid <= MAX_BID):
            raise BadInput(
                f"peer {self.seat.place + 1} claims {records} records and bids {bid}. "
                f"It takes a whole number from 1, and a bid from 0 to {MAX_BID:g}."
            )
        return Sent(offer.change.detach().float(), records, bid)

    def _make(self, view: View, share: float, base: Tensor, model: Models, train: Train) -> Tensor | Offer:
        seat, behaviour, calls = self.seat, self.behaviour, count(1)
        source = seat.group[0] if self.team else seat.place
        key = None if self.seed is None else f"{self.seed} {source} {view.number}".encode()

        def counted(records: Records) -> Tensor:
            if (call := next(calls)) > behaviour.trainings:
                raise BadInput(
                    f"{seat.behaviour} trains more often than the {behaviour.trainings} a round that its privacy "
                    "budget is charged for. Raise its `trainings`."
                )
            if len(records) > len(self.records) and not behaviour.steals:
                raise BadInput(f"{seat.behaviour} trains on more records than it has. Each may be used once.")
            return train(records, key and b"%b %d" % (key, call))

        used = max(1, round(share * behaviour.effort * size_of(self.records)))
        turn = Turn(
            view=view,
            network=self.network,
            base=base.clone(),
            model=model,
            records=sample(self.records, used, [self.draw, seat.place]),
            train=counted,
            labels=lambda: self._labels,
            rank=seat.group.index(seat.place),
            allies=self.team.records if self.team else [lambda: self.records],
            stolen=self.validation if behaviour.steals else None,
            memory=self.memory,
        )
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int.from_bytes(hashlib.sha256(key or os.urandom(32)).digest()[:8]))
            made = behaviour.act(turn)
        if not all(isinstance(name, str) and isinstance(value, Tensor) for name, value in self.memory.items()):
            raise BadInput(f"{seat.behaviour} should keep only tensors in turn.memory, each under a name.")
        if behaviour.trainings and next(calls) == 1:
            self.idle.add(view.number)
        return made

    @cached_property
    def _labels(self) -> Labels:
        return Labels.of(self.validation().y)

    def _cost(self, share: float) -> float:
        return self.seat.round_cost + self.seat.record_cost * share * self.behaviour.effort * size_of(self.records)

    def _price(self, share: float) -> float:
        return self._cost(share) + self.gas


def players(plan: LocalPlan, task: Task, network: Network, seed: int | None = None) -> list[Player]:
    """In the plan's order. Each loads its records when it first needs them."""
    local, everyone, validation = plan.local, seats(plan.local, task), cache(task.validation)
    team = cache(lambda group: Team([cache(everyone[place].records) for place in group]))
    gas, made = ROUND_GAS * local.gas_price_gwei / 1e9, []
    for seat in everyone:
        behaviour = behaviour_of(seat.behaviour, seat.strength, plan.code)
        policy, allies = choose(seat.policy, POLICIES, plan.code), team(seat.group) if behaviour.colludes else None
        made.append(
            Player(seat, behaviour, policy, network, plan.training.rounds, validation, gas, local.seed, seed, allies)
        )
    return made
