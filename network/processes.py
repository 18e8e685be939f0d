"""The processes that replicas and peers live in. They fork from one server, so heavy modules are loaded once."""

import logging
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import forkserver
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import ModuleType

from ..common import code
from ..common.errors import FedledgerError

MAX_DEATHS = 5  # Of one process, with no round finished in between.

_DYING_S = 0.5  # A killed server refuses connections a moment before it is seen to be gone.
_CONTEXT = multiprocessing.get_context("forkserver")
_ENVIRONMENT = {
    "PYTHONSAFEPATH": "1",
    # The processes share the cores, and threads that wait for each other would waste them.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # glibc reuses large buffers instead of mapping them afresh at every training step.
    "MALLOC_MMAP_THRESHOLD_": str(2**28),
    "MALLOC_TRIM_THRESHOLD_": str(2**28),
}


def preload(module: str) -> None:
    """Start the server, which imports `module` while the caller goes on. It and its children ignore Ctrl-C."""
    _CONTEXT.set_forkserver_preload([module])
    _ensure_server()


def _ensure_server() -> None:
    saved, main = os.environ.copy(), threading.current_thread() is threading.main_thread()
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN) if main else None  # No other thread may.
    try:
        os.environ.update(_ENVIRONMENT)
        with _no_main():
            forkserver.ensure_running()
    finally:
        if handler is not None:
            signal.signal(signal.SIGINT, handler)
        for name in _ENVIRONMENT.keys() - saved.keys():
            os.environ.pop(name, None)
        os.environ.update(saved)


@contextmanager
def _no_main() -> Iterator[None]:
    """A child would run the caller's script again, which it does not need, and which may have no guard."""
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def reserved_ports(count: int) -> Iterator[list[int]]:
    """Ports that the system gives to nobody else meanwhile. These sockets do not listen, so a child can."""
    with ExitStack() as stack:
        holders = [stack.enter_context(socket.socket()) for _ in range(count)]
        for holder in holders:
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(("", 0))  # macOS lets a child bind loopback beside the wildcard, and not beside loopback.
        yield [holder.getsockname()[1] for holder in holders]


@dataclass
class _Job:
    work: Callable[[], None]
    log: Path
    process: BaseProcess
    outcome: Connection
    """Brings None or an error when the work ends, and closes when the process does.

    An exit code would come through the server, which may have died while its children live.
    """
    deaths: int


class Processes:
    """Named jobs that are started again if they are killed, and that end with this process however it ends."""

    def __init__(self, hashes: Mapping[str, str] = {}, before_restart: Callable[[str], None] = lambda _: None) -> None:
        """The jobs may run the code with these `hashes`, as this process read it."""
        self._jobs: dict[str, _Job] = {}
        self._code = [copy for copy in code.held() if copy.digest in hashes.values()]
        self._before_restart = before_restart

    def start(self, name: str, work: Callable[[], None], log: Path, deaths: int = 0) -> None:
        for _ in range(MAX_DEATHS):
            _ensure_server()
            outcome, theirs = _CONTEXT.Pipe(duplex=False)
            process = _CONTEXT.Process(target=_live, args=(work, self._code, log, theirs), name=name, daemon=True)
            # The server or the child may be killed meanwhile.
            with theirs, _no_main(), suppress(ConnectionError, EOFError):
                process.start()
                self._jobs[name] = _Job(work, log, process, outcome, deaths)
                return
            outcome.close()
            time.sleep(_DYING_S)
        raise FedledgerError(f"{name} cannot be started, because the process that it forks from keeps dying.")

    def check(self) -> Iterator[str]:
        """Raise what a job raised. Start again each that was killed, and yield its name."""
        for name, job in list(self._jobs.items()):
            if not job.outcome.poll():
                continue
            try:
                error = job.outcome.recv()
            except EOFError:
                self._end(name)
                if job.deaths + 1 == MAX_DEATHS:
                    raise FedledgerError(
                        f"{name} keeps dying, with code {job.process.exitcode}. See {job.log}."
                    ) from None
                self._before_restart(name)
                self.start(name, job.work, job.log, job.deaths + 1)
                yield name
            else:
                self._end(name)
                if error:
                    raise error

    def forgive(self) -> None:
        for job in self._jobs.values():
            job.deaths = 0

    def close(self) -> None:
        """Whatever a job must keep is on disk before anyone relies on it, so killing it loses nothing."""
        for job in self._jobs.values():
            if job.process.pid and not job.outcome.poll():
                with suppress(ProcessLookupError):
                    os.kill(job.process.pid, signal.SIGKILL)
        for name in list(self._jobs):
            self._end(name)

    def _end(self, name: str) -> None:
        """Wait for a process that is on its way out."""
        job = self._jobs.pop(name)
        with job.outcome, suppress(EOFError):
            while True:
                job.outcome.recv_bytes()
        job.process.join()


def _live(work: Callable[[], None], copies: list[code.Copy], log: Path, outcome: Connection) -> None:
    threading.Thread(target=_die_with_parent, daemon=True).start()
    # A user's code may start workers, as a DataLoader does, in the way that it would in its own script.
    multiprocessing.current_process().daemon = False
    multiprocessing.set_start_method(None, force=True)
    try:
        with log.open("ab") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        form = "%(asctime)s %(process)d %(levelname)s %(message)s"
        logging.basicConfig(level=logging.INFO, format=form, force=True)
        logging.info("started")
        code.adopt(copies)
        with code.blamed():
            work()
        outcome.send(None)
    except (FedledgerError, OSError) as error:
        logging.exception("failed")
        outcome.send(error)
    except Exception:
        logging.exception("crashed")
        os._exit(1)
    os._exit(0)  # No thread that the work left behind may keep the parent waiting.


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
