"""Deletes old updates from an IPFS node, if the plan says `keep_updates`. No other file that the chain names goes."""

import logging

from ..ledger.history import History
from ..plan import Plan
from ..storage.blobs import Blobs, Unavailable
from ..storage.rpc import Refused
from .documents import Report, Verdict, read

log = logging.getLogger(__name__)

# A peer may submit any CID. These verdicts prove that the file is an update, and so no model, report or workings.
UPDATES: tuple[Verdict, ...] = ("usable", "stale", "non-finite", "copied", "wrong-tensors")
# A sweep takes time for each pin. So it waits for one file in so many to be due, and its cost for a file stays flat.
SHARE = 8
MIRROR_S = 600


def notice(plan: Plan) -> str | None:
    """What the plan gives up."""
    if (keep := plan.round.keep_updates) is None or keep >= plan.training.rounds:
        return None
    return (
        f"round.keep_updates is {keep}, so older updates are deleted. In the end an audit cannot recompute the models "
        f"and scores of {_up_to(plan.training.rounds - keep)}, and checks only their signatures and money."
    )


def _up_to(number: int) -> str:
    return f"rounds 1 to {number}" if number > 1 else "round 1"


class Retention:
    """One for each IPFS node. A sweep deletes all that has no pin, so whoever fetches files to the node must pin them.

    A gateway does not, since it passes on blocks. There `mirror` first pins each round's model, report and workings.
    """

    def __init__(self, blobs: Blobs, history: History, plan: Plan, mirror: bool = False) -> None:
        self._blobs, self._history, self._keep, self._mirror = blobs, history, plan.round.keep_updates, mirror
        self._seen = self._swept = self._mirrored = 0  # Rounds.
        self._due = self._pins = 0  # Files.
        self._finished = False
        self._named: dict[int, tuple[str, ...]] = {}
        self.noted = 0
        """The history may forget the rounds up to this."""
        self._note()

    def tick(self) -> None:
        """Sweep if that is due. After a failure, the next round or the next start tries again."""
        ended = self._history.ended is not None
        self._note()
        last = max(0, self.noted - self._keep) if self._keep else 0
        if self._finished or last == (self._swept if ended else self._seen):
            return
        self._due += sum(len(self._named[number]) for number in range(self._seen + 1, last + 1))
        self._seen = last
        if ended or SHARE * self._due >= self._pins:
            try:
                self._sweep(last)
            except (Unavailable, Refused) as error:
                log.warning("old updates are kept for now: %s", error)
            self._finished = ended

    def _note(self) -> None:
        for done in self._history.finalized[self.noted :]:
            if self._keep:
                self._named[done.number] = tuple(done.submissions.values())
            self.noted = done.number

    def _sweep(self, last: int) -> None:
        for number in range(self._mirrored + 1, self.noted + 1) if self._mirror else ():
            cid, report = self._report(number)
            self._blobs.pin(report.model, report.workings, cid, timeout_s=MIRROR_S)
            self._mirrored = number
        pinned, old = self._blobs.pinned(), range(self._swept + 1, last + 1)
        loose = pinned.difference(
            *(self._named[number] for number in range(last + 1, self.noted + 1)),
            *(later.submissions.values() for later in self._history.rounds[self.noted :]),
        )
        lines = (line for n in old if not loose.isdisjoint(self._named[n]) for line in self._report(n)[1].lines)
        gone = {line.update for line in lines if line.verdict in UPDATES} & loose
        self._blobs.unpin(*gone)
        self._blobs.collect()
        for number in old:
            del self._named[number]
        self._swept, self._due, self._pins = last, 0, len(pinned) - len(gone)
        log.info("deleted the updates of %s", _up_to(last))

    def _report(self, number: int) -> tuple[str, Report]:
        result = self._history.rounds[number - 1].result
        assert result is not None
        return result.report, read(self._blobs, result.report, Report)
