"""`fedledger audit`."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..common.errors import FedledgerError
from ..hosts.sources import opened
from .options import HomeOption, JsonOption
from .output import print_json, say

LINE_S = 5


def audit(home: HomeOption = None, json: JsonOption = False) -> None:
    """Replay every round, and check signatures, models, scores and money."""
    with _progress() as show, opened(home) as found:
        keys = found.reader_keys()
        from ..node import auditor

        assert found.blobs is not None
        result = auditor.audit(found.contract, found.blobs, keys, show)
    for note in result.notes:
        say(f"note: {note}")
    if json:
        print_json(result)
    elif result.ok and result.not_recomputed:
        print(f"The audit passed in part: signatures and money are right in {result.rounds} rounds.")
        print(f"Models and scores are right in {result.rounds - result.not_recomputed} of them.", end=" ")
        print(f"In {result.not_recomputed} they could not be recomputed, since the updates were deleted.")
    elif result.ok:
        checked = f"{result.rounds} rounds and {result.updates} updates"
        print(f"The audit passed: signatures, models, scores and money are right in {checked}.")
    if not result.ok:
        raise FedledgerError(f"the audit failed: {result.mismatch}")


@contextmanager
def _progress() -> Iterator[Callable[[int, int, int], None]]:
    """A bar on a terminal, and elsewhere a line every few seconds. Both go on while one round takes long."""
    from rich.console import Console
    from rich.progress import Progress

    console, over, started = Console(stderr=True), threading.Event(), time.monotonic()
    bar = Progress(console=console, transient=True, disable=not console.is_terminal)
    task = bar.add_task("audit: opening the ledger", total=None)

    def show(done: int, total: int, updates: int) -> None:
        words = f"audit: {done:,} of {total:,} rounds and {updates:,} updates checked"
        bar.update(task, description=words, completed=done, total=total)

    def say_lines() -> None:
        while not over.wait(LINE_S):
            say(f"{bar.tasks[0].description}, {time.monotonic() - started:.0f} s")

    if not console.is_terminal:
        say(bar.tasks[0].description)
        threading.Thread(target=say_lines, daemon=True).start()
    try:
        with bar:
            yield show
    finally:
        over.set()
