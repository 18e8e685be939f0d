"""A task whose sites screen their records before training."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ..records import Records
from ..screening import screen_by
from .task import Task

log = logging.getLogger(__name__)


class Screened:
    def __init__(self, task: Task, choice: str, folder: Path) -> None:
        self._task, self._choice, self._folder = task, choice, folder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._task, name)

    def sites(self) -> Sequence[Callable[[], Records]]:
        return [partial(self._screen, number, load) for number, load in enumerate(self._task.sites(), 1)]

    def _screen(self, number: int, load: Callable[[], Records]) -> Records:
        records, findings = screen_by(self._choice, load(), self._task, self._folder)
        log.info("peer-%d: %s", number, " ".join(findings.lines()))
        return records
