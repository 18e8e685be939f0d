"""An aggregator on its own host, with its own IPFS node in the private swarm."""

import logging
import socket
import threading
from contextlib import ExitStack, closing
from functools import partial

from ..network import programs
from ..node.aggregator import Aggregator, Cluster
from ..node.retention import Retention
from ..storage.blobs import Blobs
from ..storage.local import Swarm, local_kubo
from .member import Member, NotYet
from .messages import Place, Secrets
from .session import Pulse, connected
from .vigil import Vigil, beating, persist

log = logging.getLogger(__name__)


class AggregatorNode:
    def __init__(self, member: Member) -> None:
        assert member.identity.place is not None
        self._member, self._place = member, member.identity.place
        self._pulse = Pulse(member)

    def run(self) -> None:
        """Take part, and after the end go on serving this node's copy of the files. It returns if it is replaced."""
        with beating(self._pulse.beat):
            persist(self._session)

    def _session(self) -> None:
        member, self._pulse.leading = self._member, False
        history = member.history(member.contract())
        if member.address not in history.aggregators and member.address in history.replaced:
            log.info("this aggregator has been replaced")
            return
        secrets = member.secrets()
        assert secrets.swarm and secrets.owner
        swarm = Swarm(secrets.swarm, _resolve(self._place.host), self._place.port + 1)
        others = [place for address, place in secrets.replicas.items() if address != member.address]
        with ExitStack() as stack:
            kubo = local_kubo(programs.kubo(), member.path / "ipfs", member.path / "kubo.log", swarm)
            blobs = stack.enter_context(closing(Blobs(stack.enter_context(kubo), pinning=True)))
            for place in secrets.owner, *others:  # Each in its own thread, since a silent one takes seconds.
                stack.enter_context(beating(partial(blobs.connect, place.host, place.port + 1, place.node_id)))
            self._take_part(blobs, secrets, others)

    def _take_part(self, blobs: Blobs, secrets: Secrets, others: list[Place]) -> None:
        member = self._member
        with connected(member, blobs) as (federation, watch):
            history = federation.history
            if len(secrets.reader_keys.split()) != 1 + len(history.readers):
                raise NotYet("the gateway has not caught up with a replacement.")
            address, *addresses = (f"{place.host}:{place.port}" for place in (self._place, *others))
            cluster = Cluster(address, addresses, str(secrets.raft), member.path / f"raft-{len(history.readers)}")
            vigil, retention = Vigil(member, history), Retention(blobs, history, federation.plan)

            def tick() -> None:
                vigil.tick()
                retention.tick()

            Aggregator(federation, watch, member.identity.key, secrets.reader_keys, cluster, self._lead).run(tick)
            self._pulse.leading = False
            if history.ended is None:
                raise NotYet("an aggregator was replaced, so the keys have changed.")
            while True:
                retention.tick()
                watch.wait(5)
                blobs.node_id()  # Raises if Kubo has died, which starts it again.

    def _lead(self, leading: bool) -> None:
        self._pulse.leading = leading
        if leading:
            threading.Thread(target=self._pulse.beat, daemon=True).start()


def _resolve(host: str) -> str:
    try:
        return socket.gethostbyname(host)
    except OSError as error:
        raise NotYet(f"this aggregator's own host name, {host}, does not resolve: {error}.") from None
