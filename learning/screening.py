"""A peer's check of its own records: by L2 norm, and by an Isolation Forest (Liu, Ting and Zhou, 2008).

Both are fitted on public data and judge each record alone, so one record more or less changes no other's verdict. A
flagged record is muted, not dropped: the count and the sampling rate stay as they were, and so does the DP guarantee.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ..common.errors import BadInput
from .records import Records, arguments
from .tables.schema import NORM

if TYPE_CHECKING:
    from .tasks.task import Task

ENOUGH = 50  # Reference records for one forest.
FALSE_ALARMS = 0.005
LISTED = 20


@dataclass(frozen=True)
class Findings:
    """For the peer alone. Records are counted from 1, in the file's order."""

    records: int
    large: list[int]
    isolated: list[int]

    def lines(self) -> list[str]:
        lines = [f"Screening mutes {len({*self.large, *self.isolated}):,} of {self.records:,} records."]
        for what, found in (("with too large a norm", self.large), ("unlike the reference data", self.isolated)):
            if found:
                listed = ", ".join(map(str, found[:LISTED])) + ", ..." * (len(found) > LISTED)
                lines.append(f"  {len(found):,} {what}, counting records from 1: {listed}")
        return lines


def screen_by(choice: str, records: Records, task: "Task", folder: Path = Path()) -> tuple[Records, Findings]:
    """`choice` is a file of public records, or "schema" for a table."""
    if choice != "schema":
        return screen(records, task.read(folder / choice))
    if not hasattr(task, "schema"):
        raise BadInput("only a table has a schema to screen by. Name a file of public reference records.")
    return screen(records, None)


def screen(records: Records, reference: Records | None) -> tuple[Records, Findings]:
    """The same records, with those muted that are unlike the public ones, or without any, unlike a table's schema."""
    x = _flat(records)
    if reference is None:
        limit, isolated = 3 * NORM, torch.zeros(len(x), dtype=torch.bool)
    else:
        public = _flat(reference)
        if len(public) < ENOUGH or public.shape[1] != x.shape[1] or not public.isfinite().all():
            raise BadInput(
                f"screening needs at least {ENOUGH} finite reference records of the same shape as the peer's."
            )
        if public.shape == x.shape and torch.equal(public.sum(1).sort().values, x.sum(1).sort().values):
            raise BadInput("the reference data is the peer's own, which would void its privacy. Name public data.")
        limit = 1.5 * float(np.quantile(public.norm(dim=1).numpy(), 1 - FALSE_ALARMS))
        isolated = _isolated(x.nan_to_num(), records.y, public, reference.y)
    large = ~(x.norm(dim=1) <= limit)
    found = Findings(len(x), *((flags.nonzero().flatten() + 1).tolist() for flags in (large, isolated)))
    return replace(records, muted=large | isolated), found


def _flat(records: Records) -> Tensor:
    return torch.cat([part.reshape(len(part), -1).float() for part in arguments(records.x)], 1)


def _isolated(x: Tensor, y: Tensor, public: Tensor, labels: Tensor) -> Tensor:
    """Each class has its own forest, since a rare class is made of outliers among the others."""
    from sklearn.ensemble import IsolationForest

    if y.is_floating_point() or y.dim() > 1:
        y, labels = torch.zeros(len(x)), torch.zeros(len(public))
    isolated = torch.zeros(len(x), dtype=torch.bool)
    for label in labels.unique():
        if len(known := public[labels == label].numpy()) >= ENOUGH and (rows := y == label).any():
            forest = IsolationForest(random_state=0).fit(known)
            least = np.quantile(forest.score_samples(known), FALSE_ALARMS)
            isolated[rows] = torch.from_numpy(forest.score_samples(x[rows].numpy()) < least)
    return isolated
