"""Who holds which records in a federation on one machine."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ..plan.local import Local
from .records import Records
from .split import deal
from .tasks import Task


@dataclass(frozen=True)
class Seat:
    behaviour: str
    size: int
    """The number of records that the owner admits it with."""
    records: Callable[[], Records]
    site: int | None = None
    """The place of its records among the task's sites, if they are a user's own."""


def seats(local: Local, task: Task) -> list[Seat]:
    """In the plan's order."""
    shards = deal(task.labels(), len(local.cast), local.alpha, local.seed)
    return [Seat(name, len(rows), partial(task.train, rows)) for name, rows in zip(local.cast, shards, strict=True)]
