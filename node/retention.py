"""Deletes old updates from an IPFS node, if the plan says `keep_updates`. No other file that the chain names goes."""

import logging

from ..ledger.history import History, Round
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


def expired(history: History, plan: Plan) -> int:
    """The last round whose updates may be gone, or 0."""
    return max(0, len(history.finalized) - plan.round.keep_updates) if plan.round.keep_updates else 0


def notice(plan: Plan) -> str | None:
    """What the plan gives up."""
    if (keep := plan.round.keep_updates) is None or keep >= plan.training.rounds:
        return None
    return (
        f"round.keep_updates is {keep}, so older updates are deleted. In the end an audit cannot recompute the models "
        f"and scores of {up_to(plan.training.rounds - keep)}, and checks only their signatures and money."
    )


def up_to(number: int) -> str:
    return f"rounds 1 to {number}" if number > 1 else "round 1"


class Retention:
    """One for each IPFS node. A sweep deletes all that has no pin, so whoever fetches files to the node must pin them.

    A gateway does not, since it passes on blocks. There `mirror` first pins each round's model, report and workings.
    """

    def __init__(self, blobs: Blobs, history: History, plan: Plan, mirror: bool = False) -> None:
        self._blobs, self._history, self._plan, self._mirror = blobs, history, plan, mirror
        self._seen = self._swept = self._mirrored = 0  # Rounds.
        self._due = self._pins = 0  # Files.
        self._finished = False

    def tick(self) -> None:
        """Sweep if that is due. After a failure, the next round or the next start tries again."""
        ended = self._history.ended is not None
        last = expired(self._history, self._plan)
        if self._finished or last == (self._swept if ended else self._seen):
            return
        self._due += sum(len(done.submissions) for done in self._history.rounds[self._seen : last])
        self._seen = last
        if ended or SHARE * self._due >= self._pins:
            try:
                self._sweep(last)
            except (Unavailable, Refused) as error:
                log.warning("old updates are kept for now: %s", error)
            self._finished = ended

    def _sweep(self, last: int) -> None:
        rounds = self._history.rounds
        for done in rounds[self._mirrored :] if self._mirror else ():
            if done.result:
                report = read(self._blobs, done.result.report, Report)
                self._blobs.pin(report.model, report.workings, done.result.report, timeout_s=MIRROR_S)
                self._mirrored = done.number
        pinned = self._blobs.pinned()
        loose = pinned.difference(*(recent.submissions.values() for recent in rounds[last:]))
        gone = {cid for done in rounds[self._swept : last] for cid in self._updates(done, loose)}
        self._blobs.unpin(*gone)
        self._blobs.collect()
        self._swept, self._due, self._pins = last, 0, len(pinned) - len(gone)
        log.info("deleted the updates of %s", up_to(last))

    def _updates(self, done: Round, among: set[str]) -> list[str]:
        if done.result is None or among.isdisjoint(done.submissions.values()):
            return []
        lines = read(self._blobs, done.result.report, Report).lines
        return [line.update for line in lines if line.verdict in UPDATES and line.update in among]
