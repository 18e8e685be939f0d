"""`fedledger run`."""

import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from ..common.errors import FedledgerError
from ..network.progress import Progress, in_words
from .main import STARTED
from .options import JsonOption, RayOption, SetOption, refuse_data
from .output import print_json, print_table, printable, say

if TYPE_CHECKING:
    from ..network.outcome import RunResult

INTERRUPTED = 130


def run(
    plan: Annotated[Path | None, Argument(help="A TOML plan. Without one, a demonstration with two cheats.")] = None,
    overrides: SetOption = None,
    home: Annotated[
        Path | None, Option(metavar="DIR", help="The run's folder. An unfinished run there is resumed.")
    ] = None,
    ray: RayOption = None,
    json: JsonOption = False,
) -> None:
    """Run a whole federation on this machine."""
    from ..network.forkserver import STEWARD, preload

    preload(STEWARD)  # At once, since nothing takes as long. If the plan is bad, it ends with this process.

    from ..planfile import load_plan

    refuse_data(plan)
    chosen = load_plan(plan, overrides or ())

    from ..network import run as network
    from ..network.home import Home

    if home and Home(home).exists and not plan and not overrides:
        chosen = Home.existing(home).manifest.plan
    chosen = network.checked(chosen, Progress(), ray)
    folder = Home(home) if home else Home.for_plan(chosen)
    try:
        result = network.run(folder, chosen, Progress(), STARTED, ray=ray)
    except KeyboardInterrupt:
        say(f"Stopped. The same command resumes the run, and so does: {command('run', '--home', folder.path)}")
        raise Exit(INTERRUPTED) from None
    if json:
        print_json(result)
    else:
        _print(result, chosen.local.data)
    if result.stopped:
        raise FedledgerError(f"the federation ended after {len(result.rounds)} rounds: {result.stopped}")


def _print(result: "RunResult", files: Sequence[str]) -> None:
    figures = f"{result.measured_on.title()} {in_words(result.metrics)}"
    print(printable(f"{figures} after {len(result.rounds)} rounds, in {result.total_s:.1f} s.").join("\n\n"))
    if result.measured_on == "validation":
        print("There is no test data, so these metrics are from the validation set, which also steered training.\n")
    if (recall := result.metrics.get("recall")) is not None and recall < 0.5:
        print("Recall is at a probability of 0.5. To find more positives, give `predict` a lower --threshold.\n")
    data = dict(enumerate(files))  # The honest peers come first.
    rows = [SimpleNamespace(**vars(peer), data=data.get(place)) for place, peer in enumerate(result.peers)]
    print_table(rows, ["name", "data", "behaviour", "status", "records", "score", "earned", "slashed", "epsilon"])
    if earlier := [
        peer for peer in result.peers if peer.epsilon and abs((peer.epsilon_total or 0) - peer.epsilon) > 0.005
    ]:
        totals = (f"{p.name} {'no bound' if p.epsilon_total is None else f'{p.epsilon_total:.2f}'}" for p in earlier)
        print(f"\nEpsilon of each data set over all its runs: {', '.join(totals)}.")
    print("\nNext:")
    for words in ["ledger", "peers"], ["audit"], ["export", "model.safetensors"]:
        print(f"  {command(*words, '--home', result.home)}")


def command(*words: str | Path) -> str:
    """A command that works as pasted, whether or not this program's environment is active."""
    program = Path(sys.argv[0]).absolute()
    on_path = shutil.which(program.name) == str(program)
    return shlex.join(map(str, [program.name if on_path else program, *words]))
