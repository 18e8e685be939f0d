"""A peer's or an aggregator's connection to its federation, checked against what it agreed to and has seen."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from ..common.errors import FedledgerError
from ..ledger.watch import Watch
from ..node.federation import Federation
from ..storage.blobs import Blobs
from .member import Member
from .messages import Heartbeat


@contextmanager
def connected(member: Member, blobs: Blobs) -> Iterator[tuple[Federation, Watch]]:
    contract = member.contract()
    member.history(contract)
    with closing(Watch(contract)) as watch:
        federation = Federation(contract, blobs, watch.history)
        if federation.plan != member.identity.plan:
            raise FedledgerError("the federation's plan on the chain is not the one in this member's invite.")
        yield federation, watch


def heartbeat(member: Member, leading: bool = False) -> None:
    member.ask("heartbeat", Heartbeat(leading=leading))
    (member.path / "alive").touch()
