"""A peer's or an aggregator's connection to its federation, checked against what it agreed to and has seen."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager

from ..common.errors import FedledgerError
from ..ledger.watch import Watch
from ..node.card import FROZEN
from ..node.federation import Federation
from ..storage.blobs import Blobs
from .member import Member
from .messages import Heartbeat

log = logging.getLogger(__name__)


@contextmanager
def connected(member: Member, blobs: Blobs) -> Iterator[tuple[Federation, Watch]]:
    contract = member.contract()
    with closing(member.checked(contract, Watch)) as watch:
        federation = Federation(contract, blobs, watch.history, member.path / FROZEN)
        if federation.plan != member.identity.plan:
            raise FedledgerError("the federation's plan on the chain is not the one in this member's invite.")
        yield federation, watch


class Pulse:
    """A node's heartbeat. It is also the first to know that the gateway is out of reach, and says so."""

    def __init__(self, member: Member) -> None:
        self._member = member
        self._lost = False
        self.leading = False

    def beat(self) -> None:
        try:
            self._member.ask("heartbeat", Heartbeat(leading=self.leading))
        except FedledgerError as error:
            if not self._lost:
                log.warning("%s", error)
            self._lost = True
            return
        if self._lost:
            log.info("the gateway answers again")
        self._lost = False
        (self._member.path / "alive").touch()
