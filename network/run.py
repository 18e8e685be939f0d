"""A whole federation on this machine."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import TYPE_CHECKING

from ..plan import LocalPlan
from . import programs
from .home import Home
from .processes import preload

if TYPE_CHECKING:
    from .outcome import Display, RunResult


def run(home: Home, plan: LocalPlan, display: "Display", started: float) -> "RunResult":
    """Start or resume the run in `home`, and stop all that was started. Times count from `started` (`perf_counter`)."""
    resuming = home.exists
    with home.claim(plan), ExitStack() as stack:
        display.say(f"{'resuming' if resuming else 'starting'} the run in {home.path}")
        # Start-up is mostly imports, so the children's, this process's and the two programs' go on side by side.
        preload(f"{__package__}.jobs")
        programs.anvil()
        programs.kubo()
        from .services import services

        with ThreadPoolExecutor() as pool:
            starting = pool.submit(stack.enter_context, services(home))
            from .supervisor import supervise
        return supervise(home, plan, starting.result(), display, started)
