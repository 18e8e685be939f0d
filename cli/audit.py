"""`fedledger audit`."""

from ..common.errors import FedledgerError
from .options import HomeOption, JsonOption
from .output import print_json, say


def audit(home: HomeOption = None, json: JsonOption = False) -> None:
    """Replay every round, and check signatures, models, scores and money."""
    from ..network.home import Home

    folder = Home.existing(home)

    from rich.console import Console
    from rich.progress import Progress

    from ..ledger.contract import Contract
    from ..ledger.rpc import Rpc
    from ..network.services import reopen
    from ..node import auditor
    from ..storage.blobs import Blobs

    console = Console(stderr=True)
    with reopen(folder) as (rpc, contract, ipfs), Progress(console=console, transient=True) as progress:
        bar = progress.add_task("auditing", total=None)
        result = auditor.audit(
            Contract(Rpc(rpc), contract),
            Blobs(ipfs),
            folder.keys.reader,
            lambda done, total: progress.update(bar, completed=done, total=total),
        )
    for note in result.notes:
        say(f"note: {note}")
    if json:
        print_json(result)
    elif result.ok:
        checked = f"{result.rounds} rounds and {result.updates} updates"
        print(f"The audit passed: signatures, models, scores and money are right in {checked}.")
    if not result.ok:
        raise FedledgerError(f"the audit failed: {result.mismatch}")
