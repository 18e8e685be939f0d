"""What every node does beside its role: it reconnects, shows that it is alive, and remembers and logs the rounds."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from ..common.child import Stopped
from ..common.errors import FedledgerError
from ..ledger.history import History
from ..ledger.rpc import ChainDown, Refused
from ..ledger.wallet import NoFunds
from ..node.status import summary
from ..storage.blobs import StorageDown, Unavailable
from .member import Member, NotYet

log = logging.getLogger(__name__)

BEAT_S = 2
RETRY_S = 1
REFUSED_S = 10  # A transaction that is refused again may cost gas.
QUIET_S = 3
REMIND_S = 30


def persist(session: Callable[[], None]) -> None:
    """Run a session to its end, starting it again for as long as something that it needs is away."""
    cause, remind_at = None, 0.0
    while True:
        try:
            return session()
        except (ChainDown, StorageDown, Stopped, Unavailable, NotYet, Refused, NoFunds) as error:
            if str(error) != cause or time.monotonic() > remind_at:
                cause, remind_at = str(error), time.monotonic() + REMIND_S
                log.log(logging.INFO if isinstance(error, NotYet) else logging.WARNING, "waiting: %s", error)
            time.sleep(REFUSED_S if isinstance(error, Refused) else RETRY_S)


@contextmanager
def beating(beat: Callable[[], object]) -> Iterator[None]:
    """Call `beat` regularly in another thread, so that a long step of training does not look like death."""
    done = threading.Event()

    def repeat() -> None:
        while not done.is_set():
            with suppress(FedledgerError, OSError):
                beat()
            done.wait(BEAT_S)

    threading.Thread(target=repeat, daemon=True).start()
    try:
        yield
    finally:
        done.set()


class Vigil:
    def __init__(self, member: Member, history: History, on_round: Callable[[], object] = lambda: None) -> None:
        self._member, self._history, self._on_round = member, history, on_round
        self._finalized = -1
        self._summary, self._remind_at = "", 0.0
        self.tick()

    def tick(self) -> None:
        history, now = self._history, time.monotonic()
        if len(history.finalized) != self._finalized:
            self._member.remember(history)
            self._on_round()
            self._finalized = len(history.finalized)
            if self._finalized:
                log.info("round %d of %d is finalized", self._finalized, history.terms.rounds)
        if (text := summary(history)) != self._summary:
            self._summary, self._remind_at = text, now + (QUIET_S if history.ended is None else 0)
        if now >= self._remind_at:
            self._remind_at = now + REMIND_S if history.ended is None else float("inf")
            log.info("%s", text)
