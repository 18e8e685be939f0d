"""A peer: trains on its own records, within its own budget, and submits one update a round."""

import logging
import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

from torch import Tensor

from ..learning.behaviours import Behaviour, honest
from ..learning.tasks import Records
from ..ledger.history import Round
from ..ledger.wallet import Wallet
from ..ledger.watch import Watch
from ..privacy.budget import Budget
from ..privacy.randomness import Randomness
from .federation import Federation
from .trainer import Trainer
from .updates import header_for, pack

log = logging.getLogger(__name__)


class Peer:
    def __init__(
        self, federation: Federation, key: str, records: Records, budget: Budget, behaviour: Behaviour = honest
    ) -> None:
        """Raises `BudgetSpent` if the plan would take the budget past its ceiling."""
        self._federation, self._contract, self._history = federation, federation.contract, federation.history
        self._wallet = Wallet(self._contract.rpc, key)
        self._records, self._budget, self._behaviour = records, budget, behaviour
        self._name = self._contract.address
        self._trainer = Trainer(federation.plan, federation.network, federation.recipe, records)
        budget.check(self._name, self._trainer.whole)
        self._cost = self._trainer.each
        self._agreed = federation.plan.privacy.epsilon if self._cost.mechanism else math.inf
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
            train = partial(self._trainer.train, current.number, base, randomness=Randomness())
            change = self._behaviour(train, self._records, base)
            return pack(self._federation, current, header, change)

        sealed = self._budget.release(self._name, f"{current.number}:{current.base}", self._cost, produce, self._agreed)
        spent = self._budget.spent(self._cost.delta, self._name)
        self._contract.submit(self._wallet, current.number, self._federation.blobs.add(sealed), spent)
        log.info("round %d: %s submitted, at epsilon %.3f", current.number, self._member.name, spent)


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
