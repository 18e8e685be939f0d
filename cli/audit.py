"""`fedledger audit`."""

from ..common.errors import FedledgerError
from ..hosts.sources import opened
from .options import HomeOption, JsonOption
from .output import print_json, say


def audit(home: HomeOption = None, json: JsonOption = False) -> None:
    """Replay every round, and check signatures, models, scores and money."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    bar = Progress(console=console, transient=True, disable=not console.is_terminal)
    with opened(home) as (contract, blobs, reader_keys), bar:
        keys, task = reader_keys(), bar.add_task("auditing", total=None)
        from ..node import auditor

        assert blobs is not None
        result = auditor.audit(contract, blobs, keys, lambda done, total: bar.update(task, completed=done, total=total))
    for note in result.notes:
        say(f"note: {note}")
    if json:
        print_json(result)
    elif result.ok:
        checked = f"{result.rounds} rounds and {result.updates} updates"
        print(f"The audit passed: signatures, models, scores and money are right in {checked}.")
    if not result.ok:
        raise FedledgerError(f"the audit failed: {result.mismatch}")
