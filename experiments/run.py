"""An experiment from its file to its report. Whatever was done before under the same inputs is not done again."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Any

from platformdirs import user_cache_path

from ..common import code
from ..common.errors import BadInput
from ..common.files import write
from ..network import programs
from ..network.processes import cores
from ..plan import LocalPlan
from .sweep import Run, Sweep, describe, load_sweep
from .workers import Failure, Job, Workers, local_workers, ray_workers

if TYPE_CHECKING:
    from .results import Results

KEPT = ".runs"


def run_experiment(
    file: str | Path,
    out: str | Path | None = None,
    *,
    overrides: Sequence[str] = (),
    workers: int | None = None,
    ray: str | None = None,
    progress: bool = True,
) -> "Results":
    """Run a sweep, write its folder, and return its tables. A run that failed is a row of `failures`.

    `overrides` are as for `--set`. `ray` is a cluster's address, or "auto".
    """
    sweep = load_sweep(file, overrides)
    folder = Path(out or Path("results", sweep.path.stem)).absolute()
    with _claim(folder), _workers(workers, ray, progress) as perform:
        inputs = _identify(sweep, perform)
        paths = [folder / KEPT / f"{_name(run, found)}.json" for run, found in zip(sweep.runs, inputs, strict=True)]
        jobs = {
            path: Job("cell.play", (run.plan, code.held(), found))
            for run, found, path in zip(sweep.runs, inputs, paths, strict=True)
            if not isinstance(found, Failure)
        }
        wanted, retrainings = _retrainings(sweep, inputs)
        done = _complete(jobs, perform, "Running") | _complete(retrainings, perform, "Retraining")

        from .results import gather

        played = [done.get(path, found) for path, found in zip(paths, inputs, strict=True)]
        retrained = [{members: done[path] for members, path in each.items()} for each in wanted]
        results = gather(sweep, folder, inputs, played, retrained)
        results.save()
    return results


def retrain_ahead(
    file: str | Path, *, overrides: Sequence[str] = (), workers: int | None = None, ray: str | None = None
) -> tuple[int, list[Failure]]:
    """Fill the cache of retrainings alone. Returns how many the sweep needs, and what failed."""
    if not (sweep := load_sweep(file, overrides)).settings.retrain:
        raise BadInput(f'{file} retrains nothing. Under [sweep], set retrain = "alone" or "shapley".')
    with _workers(workers, ray, progress=True) as perform:
        inputs = _identify(sweep, perform)
        done = _complete(_retrainings(sweep, inputs)[1], perform, "Retraining")
    return len(done), [each for each in (*inputs, *done.values()) if isinstance(each, Failure)]


def _identify(sweep: Sweep, perform: Any) -> list[Any]:
    """The names of each run's inputs, or its failure. Bad data or code stops the sweep before it begins."""
    retrain = bool(sweep.settings.retrain)
    names = [_inputs_name(run.plan) for run in sweep.runs]
    jobs = {
        name: Job("inputs.identify", (run.plan, code.held(), retrain))
        for name, run in zip(names, sweep.runs, strict=True)
    }
    found = {}
    for name, result in perform(jobs, "Reading the data"):
        if isinstance(result, Failure) and result.bad_input:
            where = describe(sweep.runs[names.index(name)].where)
            raise BadInput(f"{sweep.path}: {result.cause} Found in: {where}.")
        found[name] = result
    return [found[name] for name in names]


def _inputs_name(plan: LocalPlan) -> str:
    parts = [*plan.aggregation.references, *plan.pay.references]
    step = f"{plan.aggregation.optimiser} {plan.aggregation.lr}"
    return " ".join([plan.model_dump_json(exclude={"aggregation", "pay", "round"}), step, *parts])


def _name(run: Run, inputs: Any) -> str:
    made_of = "" if isinstance(inputs, Failure) else inputs["software"] + inputs["data"]
    return hashlib.sha256((run.plan.model_dump_json(exclude={"folder"}) + made_of).encode()).hexdigest()[:32]


def _retrainings(sweep: Sweep, inputs: Sequence[Any]) -> tuple[list[dict[tuple[int, ...], Path]], dict[Path, Job]]:
    """For each run, where each coalition that it needs is kept. And the jobs, of which runs share many."""
    wanted: list[dict[tuple[int, ...], Path]] = []
    jobs: dict[Path, Job] = {}
    for run, found in zip(sweep.runs, inputs, strict=True):
        wanted.append({})
        if sweep.settings.retrain and not isinstance(found, Failure):
            count, folder = run.plan.local.peers, user_cache_path("fedledger") / "retrained" / found["training"]
            for size in range(count + 1) if sweep.settings.retrain == "shapley" else [count]:
                for members in combinations(range(count), size):
                    wanted[-1][members] = path = folder / f"{_coalition_name(members, count)}.json"
                    jobs.setdefault(path, Job("retraining.retrain", (run.plan, code.held(), found, members)))
    return wanted, jobs


def _coalition_name(members: Sequence[int], count: int) -> str:
    return "all" if len(members) == count else "-".join(map(str, members)) or "none"


def _complete(jobs: Mapping[Path, Job], perform: Any, doing: str) -> dict[Path, Any]:
    """The result of each job: from its file, or else computed and written there. A failure is not kept."""
    done = {}
    for path in jobs:
        with suppress(FileNotFoundError, ValueError):
            done[path] = json.loads(path.read_bytes())
    for path, result in perform({path: job for path, job in jobs.items() if path not in done}, doing, len(done)):
        if not isinstance(result, Failure):
            path.parent.mkdir(parents=True, exist_ok=True)
            write(path, json.dumps(result).encode())
        done[path] = result
    return done


@contextmanager
def _workers(count: int | None, ray: str | None, progress: bool) -> Iterator[Any]:
    """Workers that show their progress."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    if count is not None and (ray or count < 1):
        raise BadInput("--workers is a number of local processes from 1 up, and does not go with --ray.")
    console = Console(stderr=True, quiet=not progress, markup=False, highlight=False, soft_wrap=True)
    live = console.is_terminal or console.is_jupyter

    def perform(jobs: Mapping[Any, Job], doing: str, before: int = 0) -> Iterator[tuple[Any, Any]]:
        if before:
            console.print(f"{doing}: {before} of {before + len(jobs)} were done before")
        if not jobs:
            return
        total = before + len(jobs)
        with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console, disable=not live) as bar:
            task = bar.add_task(doing, total=total, completed=before)
            for number, item in enumerate(workers(jobs), before + 1):
                yield item
                bar.advance(task)
                if not live and 10 * number // total > 10 * (number - 1) // total:
                    console.print(f"{doing}: {number} of {total}")

    if not ray:
        programs.anvil()  # Fetched once, and not by every worker.
    workers: Workers
    with ray_workers(ray) if ray else local_workers(count or cores()) as workers:
        yield perform


@contextmanager
def _claim(folder: Path) -> Iterator[None]:
    from filelock import FileLock, Timeout

    try:
        if folder.exists() and not (folder / KEPT).is_dir() and any(folder.glob("[!.]*")):
            raise BadInput(f"{folder} holds other files. Choose a new or empty folder for --out.")
        (folder / KEPT).mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / KEPT / "lock").acquire(timeout=0)
    except Timeout:
        raise BadInput(f"another experiment is writing to {folder}. Wait for it, or choose another --out.") from None
    except OSError as error:
        raise BadInput(f"cannot make the folder {folder}: {error.strerror}.") from None
    with lock:
        yield
