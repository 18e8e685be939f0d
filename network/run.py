"""A whole federation on this machine."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from importlib.util import resolve_name
from typing import TYPE_CHECKING

from ..common import code
from ..common.child import Stopped
from ..common.errors import FedledgerError
from ..plan import LocalPlan
from . import programs
from .cluster import require_ray
from .forkserver import STEWARD, preload
from .home import Home
from .processes import MAX_DEATHS, Helper, later

if TYPE_CHECKING:
    from .outcome import Display, RunResult

ROOM_BYTES = 2**20
_SHARED = "pandas", "scipy", "sklearn"
"""Libraries that are slow to import and safe to fork from. If a user's code imports one, the fork server does too."""


def checked(plan: LocalPlan, display: "Display", ray: str | None = None) -> LocalPlan:
    """The plan to run, once whatever it takes from a user's files has been read and found sound."""
    if ray:
        require_ray(ray)
    if plan.task.is_public and not (plan.code or plan.local.data or plan.task.start or plan.training.epochs):
        return plan
    _preload(plan)
    from . import supervisor  # While this process would only wait.

    with closing(Helper(later("preflight:Inspector"), plan.code, display.say, None)) as inspector:
        checking = inspector.begin("check", plan, bool(ray))
        preload(*supervisor.NODES)
        return checking()


def _preload(plan: LocalPlan) -> None:
    tables = ["encoding", "files", "fitting"] if plan.task.name == "table" else []
    libraries = [name for name in code.imported(plan.code) if name.partition(".")[0] in _SHARED]
    preload(STEWARD, *(resolve_name(f"..learning.tables.{name}", __package__) for name in tables), *libraries)


def run(
    home: Home, plan: LocalPlan, display: "Display", started: float, seed: int | None = None, ray: str | None = None
) -> "RunResult":
    """Start or resume the run in `home`, and stop all that was started. Times count from `started` (`perf_counter`).

    Everything depends on the chain and IPFS. So if either fails, everything is stopped and resumed.
    With `ray`, the peers train on that cluster. A `seed` makes the peers' noise repeat, which voids their privacy.
    It is for tests.
    """
    resuming = home.exists
    with home.claim(plan):
        _check_room(home)
        display.say(f"{'resuming' if resuming else 'starting'} the run in {home.path}")
        _preload(plan)  # Start-up is mostly the import of torch. All that needs none goes on beside it.
        programs.anvil()
        programs.kubo()
        from ..ledger.rpc import ChainDown
        from ..storage.blobs import StorageDown

        done: dict[int, float] = {}
        failures = 0
        while True:
            before = len(done)
            try:
                return _attempt(home, plan, display, started, done, seed, ray)
            except (FedledgerError, OSError) as error:
                _check_room(home)
                failures = 1 if len(done) > before else failures + 1
                if not isinstance(error, Stopped | ChainDown | StorageDown) or failures == MAX_DEATHS:
                    raise
                display.say(f"starting everything again: {str(error).partition('. ')[0]}")


def _attempt(
    home: Home,
    plan: LocalPlan,
    display: "Display",
    started: float,
    done: dict[int, float],
    seed: int | None,
    ray: str | None,
) -> "RunResult":
    from .services import services

    with ExitStack() as stack:
        with ThreadPoolExecutor() as pool:
            starting = pool.submit(stack.enter_context, services(home))
            from .supervisor import supervise
        stack.callback((home.path / "live.json").unlink, missing_ok=True)  # Queries wait for the new addresses.
        return supervise(home, plan, starting.result(), display, started, done, seed, ray)


def _check_room(home: Home) -> None:
    """Each part reports a full disk in its own way, and some only by dying. A trial write names the cause."""
    try:
        with tempfile.TemporaryFile(dir=home.path) as file:
            file.write(os.urandom(ROOM_BYTES))
    except OSError as error:
        raise FedledgerError(
            f"cannot write to {home.path}: {error.strerror}. Nothing is lost: make room, and the same command resumes."
        ) from None
