"""A peer: trains on its own records, within its own budget, and answers each round with one update or none."""

import logging
import math
import time
from array import array
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import safetensors.torch

from ..common.errors import BadInput
from ..common.files import write
from ..learning.behaviours.workers import Honest
from ..learning.player import MAX_BID, Player, players
from ..learning.policies import Always, Decision, Past, Published, View
from ..learning.population import Seat
from ..learning.records import Records
from ..learning.tasks import Task
from ..ledger.history import History, Round
from ..ledger.wallet import Wallet
from ..ledger.watch import Watch
from ..plan import WEI, LocalPlan
from ..privacy.budget import Budget
from ..privacy.randomness import Randomness
from .documents import Report, read
from .federation import Federation
from .residual import Residual
from .trainer import Trainer
from .updates import header_for, pack

log = logging.getLogger(__name__)

LOOK_S = 1.0  # Between the stages of a round, only its operator can make a peer due.


class Public:
    """The latest models, and what reports say of the peers in a process. Each is fetched once, when it is needed."""

    def __init__(self, federation: Federation, models: int = 1) -> None:
        self.weights = lru_cache(maxsize=models)(federation.weights)
        self._blobs, self._history = federation.blobs, federation.history
        self._published: dict[str, list[Published]] = {}
        self._unread: deque[tuple[int, str, array[float]]] = deque()
        self._noted = 0

    def enrol(self, peer: str) -> None:
        """Before any round is noted."""
        self._published[peer] = []

    def note(self) -> None:
        """Take from the history what no report says, the pay, so that it may forget the finalized rounds."""
        for done in self._history.finalized[self._noted :]:
            if done.result and not done.submissions.keys().isdisjoint(self._published):
                pay = array("d", (done.paid_wei.get(peer, 0) / WEI for peer in self._published))
                self._unread.append((done.number, done.result.report, pay))
            self._noted = done.number

    def published(self, peer: str) -> list[Published]:
        self.note()
        while self._unread:
            number, report, pay = self._unread[0]
            lines = {line.peer: line for line in read(self._blobs, report, Report).lines}
            for (address, past), paid in zip(self._published.items(), pay, strict=True):
                if line := lines.get(address):
                    past.append(Published(number, line.records, line.bid, line.evidence, line.weight, paid))
            self._unread.popleft()
        return self._published[peer]


class Peer:
    def __init__(
        self,
        federation: Federation,
        key: str,
        records: Records | Player,
        budget: Budget | None,
        bid: float = 0.0,
        *,
        public: Public | None = None,
        memory: Path | None = None,
    ) -> None:
        """Raises `BudgetSpent` if the plan would take the budget past its ceiling.

        With records, it is honest, takes part in every round, and asks `bid` ether for each update. Only a seeded
        player, which has no privacy to account for, goes without a budget. `memory` keeps its behaviour's,
        and the codec's residual lies beside it.
        """
        self._federation, self._contract, self._history = federation, federation.contract, federation.history
        self._wallet = Wallet(self._contract.rpc, key)
        self.address = self._wallet.address
        self.player = player = records if isinstance(records, Player) else _honest(federation, records, bid)
        if budget is None and player.seed is None:
            raise BadInput("a peer needs a privacy budget.")
        self._budget, self.public, self._memory = budget, public or Public(federation), memory
        self._member = self._history.members[self.address]
        self.public.enrol(self.address)
        self._residual = Residual(memory and memory.with_suffix(".residual"))
        if memory and memory.exists():
            player.restore(safetensors.torch.load(memory.read_bytes()))

        # Identities that share a data set share its budget, and each books its own training there.
        seat, times = player.seat, max(1, player.behaviour.trainings)
        self._name = self._contract.address + ("" if seat.place == seat.holder else f"/{seat.place}")
        self._trainer = trainer = Trainer(federation.plan, federation.network, federation.recipe, player.records)
        self._cost, whole = (replace(cost, steps=times * cost.steps) for cost in (trainer.each, trainer.whole))
        self._agreed = federation.plan.privacy.epsilon if self._cost.mechanism and times == 1 else math.inf
        if budget:
            budget.check(self._name, whole)

    @property
    def is_unexpected(self) -> bool:
        """Whether it has yet to join, or has missed a deadline. After a reinstatement its operator decides."""
        member, current = self._member, self._history.current
        missed = current is not None and member.due_round < current.number + current.closed
        back = member.status == "active" and missed and self.player.behaviour.answers
        return back or (member.status == "admitted" and not member.due_round)

    def is_due(self, current: Round) -> bool:
        return not current.closed and self._member.status == "active" and self._member.due_round == current.number

    def step(self) -> bool:
        """Send the next transaction that the history calls for, and say whether there was one."""
        current = self._history.current
        if self._history.ended is None and self.is_unexpected:
            self.join()
        elif current and self.is_due(current) and self.player.behaviour.answers:
            self.answer(current)
        else:
            return False
        return True

    def join(self) -> None:
        self._contract.join(self._wallet, self._history.terms.stake_wei - self._member.stake_wei)

    def answer(self, current: Round) -> None:
        view = self.player.view(current.number, self._recall)
        if decision := self.player.decide(view):
            self._submit(current, view, decision)
        else:
            self._contract.sit_out(self._wallet, current.number)
            log.info("round %d: %s sat out", current.number, self._member.name)

    def past(self) -> list[Past]:
        """The finalized rounds in which it sent an update, with what each paid and cost."""
        return self.player.past(self._recall())

    def _submit(self, current: Round, view: View, decision: Decision) -> None:
        """Book the round's cost, train, and publish. A round that is tried again sends the same bytes."""
        player, base = self.player, self.public.weights(current.base)

        def produce() -> bytes:
            sent = player.act(
                view,
                decision,
                lambda number: base if number == current.number - 1 else self.public.weights(self._model(number)),
                lambda records, key: self._trainer.train(current.number, base, records, Randomness(key)),
            )
            header = header_for(self._federation, current, self.address, sent.records, sent.bid)
            return pack(self._federation, current, header, sent.change, self._residual)

        if self._budget is None:
            rounds = 1 + self._member.updates
            sealed, spent = produce(), replace(self._cost, steps=rounds * self._cost.steps).epsilon
        else:
            key = f"{current.number}:{current.base}"
            sealed = self._budget.release(self._name, key, self._cost, produce, self._agreed)
            spent = self._budget.spent(self._cost.delta, self._name)
        self._residual.confirm(sealed)
        if self._memory and (kept := player.kept()):  # Only now, or a crash could leave two trainings under one charge.
            write(self._memory, safetensors.torch.save(kept))
        self._contract.submit(self._wallet, current.number, self._federation.blobs.add(sealed), spent)
        log.info("round %d: %s submitted, at epsilon %.3f", current.number, self._member.name, spent)

    def _model(self, number: int) -> str:
        if not 0 <= number <= len(self._history.finalized):
            raise BadInput(f"{self.player.seat.behaviour} asks for the model after round {number}, and there is none.")
        return self._history.model(number)

    def _recall(self) -> list[Published]:
        return self.public.published(self.address)


def _honest(federation: Federation, records: Records, bid: float) -> Player:
    if not 0 <= bid <= MAX_BID:
        raise BadInput(f"the bid is {bid}, and should be from 0 to {MAX_BID:g} ether.")
    seat = Seat("honest", lambda: records, round_cost=bid)
    return Player(
        seat,
        Honest(),
        Always(),
        federation.network,
        federation.plan.training.rounds,
        lambda: federation.task.validation(),
    )


def local_peers(
    federation: Federation,
    plan: LocalPlan,
    task: Task,
    keys: Mapping[int, str],
    budget_of: Callable[[int, Seat], Budget | None],
    seed: int | None = None,
    folder: Path | None = None,
) -> list[Peer]:
    """The plan's peers at these places. With a `seed`, their rounds repeat exactly, and have no privacy."""
    everyone, peers = players(plan, task, federation.network, seed), []
    public = Public(federation, models=3 if plan.local.behaviours else 1)  # Some behaviours look back.
    for place, key in keys.items():
        holder = everyone[everyone[place].seat.holder].seat
        budget, memory = budget_of(holder.place, holder), folder and folder / f"peer-{place + 1}.safetensors"
        peers.append(Peer(federation, key, everyone[place], budget, public=public, memory=memory))
    return peers


def attend(
    federation: Federation, watch: Watch, peers: Sequence[Peer], tick: Callable[[], object] = lambda: None
) -> None:
    """Run any number of peers in this thread, until the federation ends. `tick` is called between their steps."""
    history, publics = federation.history, {peer.public for peer in peers}
    while history.ended is None:
        for public in publics:
            public.note()
        history.forget(len(history.finalized) - 1)  # A model card needs the last.
        stage, again_at = _stage(history), time.monotonic() + LOOK_S
        first = len(history.rounds) % max(1, len(peers))  # If time is short, not always the same ones miss out.
        for peer in (*peers[first:], *peers[:first]):
            while _step(watch, peer):
                watch.wait(0)
                tick()
        while True:  # Others' submissions wake this thread, and are no reason to ask every peer again.
            watch.wait(max(0, again_at - time.monotonic()) if _stage(history) == stage else 0)
            tick()
            if _stage(history) != stage or time.monotonic() >= again_at:
                break


def _stage(history: History) -> tuple[int, bool, bool]:
    return len(history.rounds), history.current is None or history.current.closed, history.ended is None


def _step(watch: Watch, peer: Peer) -> bool:
    """After a lost race, the peer is asked again."""
    with watch.racing():
        return peer.step()
    return True
