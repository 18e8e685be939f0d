"""A peer: trains on its own records, within its own budget, and submits one update a round."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial

from torch import Tensor

from ..learning.behaviours import Behaviour, honest
from ..learning.tasks import Records
from ..learning.training import descend, plain_gradients
from ..ledger.history import Round
from ..ledger.wallet import Wallet
from ..ledger.watch import Watch
from ..plan import Plan
from ..privacy.accountant import calibrate
from ..privacy.budget import Budget, Cost
from ..privacy.dpsgd import private_gradients
from ..privacy.randomness import Randomness
from .federation import Federation
from .updates import header_for, pack

log = logging.getLogger(__name__)


def cost_of(plan: Plan, records: int) -> Cost:
    """What all of a plan's rounds cost a peer with so many records."""
    training, privacy = plan.training, plan.privacy
    steps, rate = training.rounds * training.steps, min(1.0, training.batch / records)
    mechanism = None if privacy.mode == "off" else calibrate(privacy.epsilon, privacy.delta, rate, steps)
    return Cost(mechanism, steps, privacy.delta)


class Peer:
    def __init__(
        self, federation: Federation, key: str, records: Records, budget: Budget, behaviour: Behaviour = honest
    ) -> None:
        """Raises `BudgetSpent` if the plan would take the budget past its ceiling."""
        self._federation, self._contract, self._history = federation, federation.contract, federation.history
        self._wallet = Wallet(self._contract.rpc, key)
        self._records, self._budget, self._behaviour = records, budget, behaviour
        self._name = self._contract.address
        whole = cost_of(federation.plan, len(records.y))
        budget.check(self._name, whole)
        self._cost = replace(whole, steps=federation.plan.training.steps)
        self._agreed = federation.plan.privacy.epsilon if whole.mechanism else math.inf
        self._member = self._history.members[self._wallet.address]

    @property
    def is_unexpected(self) -> bool:
        """Whether it has yet to join, or has missed a deadline. After a reinstatement its operator decides."""
        member, current = self._member, self._history.current
        missed = current is not None and member.due_round < current.number + current.closed
        return (member.status == "admitted" and not member.due_round) or (member.status == "active" and missed)

    def is_due(self, current: Round) -> bool:
        return not current.closed and self._member.status == "active" and self._member.due_round == current.number

    def join(self) -> None:
        self._contract.join(self._wallet, self._history.terms.stake_wei - self._member.stake_wei)

    def submit(self, current: Round, base: Tensor) -> None:
        """Book the round's cost, train, and publish. A round that is tried again sends the same bytes."""

        def produce() -> bytes:
            header = header_for(self._federation, current, self._wallet.address, len(self._records.y))
            change = self._behaviour(partial(self._train, base), self._records, base)
            return pack(self._federation, current, header, change)

        sealed = self._budget.release(self._name, f"{current.number}:{current.base}", self._cost, produce, self._agreed)
        spent = self._budget.spent(self._cost.delta, self._name)
        self._contract.submit(self._wallet, current.number, self._federation.blobs.add(sealed), spent)
        log.info("round %d: %s submitted, at epsilon %.3f", current.number, self._member.name, spent)

    def _train(self, base: Tensor, records: Records) -> Tensor:
        network, training, mechanism = self._federation.network, self._federation.plan.training, self._cost.mechanism
        if mechanism is None:
            gradients = plain_gradients(network.module, records, training.batch)
        else:
            gradients = private_gradients(network.module, *records, mechanism, Randomness())
        return descend(network, base, gradients, training.steps, training.lr)


def attend(
    federation: Federation, watch: Watch, peers: Sequence[Peer], tick: Callable[[], object] = lambda: None
) -> None:
    """Run any number of peers in this thread, until the federation ends. `tick` is called between their steps."""
    history, weights = federation.history, lru_cache(maxsize=1)(federation.weights)

    def next_action() -> Callable[[], None] | None:
        current = history.current
        first = len(history.rounds) % max(1, len(peers))  # If time is short, not always the same ones miss out.
        for peer in (*peers[first:], *peers[:first]):
            if peer.is_unexpected:
                return peer.join
            if current and peer.is_due(current):
                return partial(peer.submit, current, weights(current.base))
        return None

    while history.ended is None:
        if action := next_action():
            with watch.racing():
                action()
        watch.wait(0 if action else 1)
        tick()
