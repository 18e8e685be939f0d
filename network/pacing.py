"""The time and the room that a local run needs. Its members take turns on one machine, where a deployment's do not."""

import shutil
from pathlib import Path

from ..plan import LocalPlan

UNHURRIED_S = 86_400
GIVE_UP = 60  # Times the plan's patience, for a step that the replicas or the peers' processes must take.
_PEERS, _WEIGHTS = 50, 5_000_000  # A round of up to so many updates, with so many weights in all, fits the defaults.


def paced(plan: LocalPlan, weights: int, all_answer: bool) -> LocalPlan:
    """The plan with longer waits where it names none. If no peer stays silent, a deadline could only lose updates."""
    peers, given = len(plan.local.cast), plan.round
    load = max(1, peers / _PEERS, peers * weights / _WEIGHTS)
    longer = {
        "deadline_s": UNHURRIED_S if all_answer else min(UNHURRIED_S, round(given.deadline_s * load)),
        "patience_s": min(UNHURRIED_S, round(given.patience_s * load)),
    }
    return plan.model_copy(update={"round": given.model_copy(update={key: longer[key] for key in plan.unset})})


class Patience:
    """When a stage counts as stuck. If the plan names no patience, nothing says how long honest work may take.

    But a replica votes through the chain only once it has settled the round, and the others need about as long.
    """

    def __init__(self, plan: LocalPlan) -> None:
        self._least_s = GIVE_UP * plan.round.patience_s
        self._most_s = UNHURRIED_S if "patience_s" in plan.unset else self._least_s
        self.begin(0)

    def begin(self, votes: int) -> None:
        """The votes that a resumed run finds say nothing of how long settling takes."""
        self._votes, self._limit_s = votes, self._most_s

    def is_over(self, waited_s: float, votes: int) -> bool:
        if votes > self._votes:
            self._limit_s = min(self._limit_s, max(self._least_s, GIVE_UP * waited_s))
        return waited_s > self._limit_s


def shortage(folder: Path, plan: LocalPlan, model_bytes: int, update_bytes: int) -> str | None:
    """What to say if the files of all rounds may not fit. A peer's budget holds its latest update too."""
    rounds, peers = plan.training.rounds, len(plan.local.cast)
    needed = rounds * model_bytes + (min(rounds, plan.round.keep_updates or rounds) + 1) * peers * update_bytes
    if needed <= (free := shutil.disk_usage(folder).free):
        return None
    return (
        f"this run may store {needed / 1e9:,.1f} GB, and its disk has {free / 1e9:,.1f} GB free. It stops when that is "
        "full, and resumes once there is room. aggregation.codec and round.keep_updates make it smaller."
    )
