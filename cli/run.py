"""`fedledger run`."""

import shlex
import shutil
import sys
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from ..common.errors import FedledgerError
from .main import STARTED
from .options import JsonOption, SetOption
from .output import print_json, print_table, say

if TYPE_CHECKING:
    from ..network.outcome import RunResult
    from ..node.documents import Report

INTERRUPTED = 130


def run(
    plan: Annotated[Path | None, Argument(help="A TOML plan. Without one, a demonstration with two cheats.")] = None,
    overrides: SetOption = None,
    home: Annotated[
        Path | None, Option(metavar="DIR", help="The run's folder. An unfinished run there is resumed.")
    ] = None,
    json: JsonOption = False,
) -> None:
    """Run a whole federation on this machine."""
    from ..planfile import load_plan

    chosen = load_plan(plan, overrides or ())

    from ..network import run as network
    from ..network.home import Home

    folder = Home(home) if home else Home.for_plan(chosen)
    if folder.exists and not plan and not overrides:
        chosen = folder.manifest.plan
    try:
        result = network.run(folder, chosen, _Progress(), STARTED)
    except KeyboardInterrupt:
        say(f"Stopped. The same command resumes the run, and so does: {_command('run', folder.path)}")
        raise Exit(INTERRUPTED) from None
    if json:
        print_json(result)
    else:
        _print(result)
    if result.stopped:
        raise FedledgerError(f"the federation ended after {len(result.rounds)} rounds: {result.stopped}")


class _Progress:
    say = staticmethod(say)

    def round_done(self, report: "Report", rounds: int, elapsed_s: float) -> None:
        counts = Counter(line.verdict for line in report.lines)
        updates = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
        metrics = f"validation accuracy {report.metrics['accuracy']:.1%}, loss {report.loss:.3f}"
        say(f"round {report.round:>{len(str(rounds))}}/{rounds} at {elapsed_s:.1f} s: {metrics}, updates: {updates}")


def _print(result: "RunResult") -> None:
    print(f"\nTest accuracy {result.accuracy:.1%} after {len(result.rounds)} rounds, in {result.total_s:.1f} s.\n")
    print_table(result.peers, ["name", "behaviour", "status", "records", "score", "earned", "slashed", "epsilon"])
    print("\nNext:")
    for command in "ledger peers", "audit":
        print(f"  {_command(command, Path(result.home))}")


def _command(words: str, home: Path) -> str:
    """A command that works as pasted, in any folder, whether or not this program's environment is active."""
    program = Path(sys.argv[0]).absolute()
    on_path = shutil.which(program.name) == str(program)
    return f"{shlex.quote(program.name if on_path else str(program))} {words} --home {shlex.quote(str(home))}"
