"""`fedledger experiment`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from ..common.errors import FedledgerError
from .options import JsonOption, RayOption, SetOption
from .output import print_json, say
from .run import INTERRUPTED

SHOWN_FAILURES = 5


def experiment(
    file: Annotated[Path, Argument(help="A TOML plan with a sweep section.")],
    overrides: SetOption = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Where results go, and a sweep resumes. By default, results/FILE.")
    ] = None,
    workers: Annotated[int | None, Option(metavar="N", min=1, help="Local processes. By default, one a core.")] = None,
    ray: RayOption = None,
    retrain_only: Annotated[bool, Option("--retrain-only", help="Only fill the cache of retrainings.")] = False,
    json: JsonOption = False,
) -> None:
    """Run a plan under many settings and seeds, and write tables and a report."""
    from ..experiments.run import retrain_ahead, run_experiment

    try:
        if retrain_only:
            count, failed = retrain_ahead(file, overrides=overrides or (), workers=workers, ray=ray)
            causes = [failure.cause for failure in failed]
            print_json({"retrainings": count, "failures": causes}) if json else print(f"{count} retrainings.")
        else:
            results = run_experiment(file, out, overrides=overrides or (), workers=workers, ray=ray)
            causes = [f"{row['run']}: {row['cause']}" for row in results.failures.to_dict("records")]
            print_json(results.overview()) if json else print(f"\n{results}")
    except KeyboardInterrupt:
        say("Stopped. The same command resumes the sweep.")
        raise Exit(INTERRUPTED) from None
    if causes:
        count = f"{len(causes)} failed, and the same command tries them again."
        count += "" if retrain_only else " failures.csv has each traceback."
        raise FedledgerError("\n".join([*causes[:SHOWN_FAILURES], count]))
