"""The processes that replicas, peers and the owner's work live in. Each is started again if it is killed."""

import logging
import os
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from multiprocessing.connection import Connection
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from ..common import code
from ..common.errors import FedledgerError
from .forkserver import Forked, fork

MAX_DEATHS = 5  # Of one process, with no round finished in between.

_DYING_S = 0.1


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


def later(name: str, *arguments: Any) -> Callable[..., Any]:
    """A call of `module:name` in this package. Only the process that makes it imports the module, and so torch."""
    return partial(_call, f"{__package__}.{name}", *arguments)


def _call(name: str, *arguments: Any) -> Any:
    return resolve_name(name)(*arguments)


@dataclass
class _Job:
    work: Callable[[], None]
    log: Path
    process: Forked
    """It sends None or an error when the work ends."""
    deaths: int


class Processes:
    """Named jobs that are started again if they are killed, and that end with this process however it ends."""

    def __init__(self, hashes: Mapping[str, str] = {}, before_restart: Callable[[str], None] = lambda _: None) -> None:
        """The jobs may run the code with these `hashes`, as this process read it."""
        self._jobs: dict[str, _Job] = {}
        self._hashes, self._before_restart = hashes, before_restart

    def start(self, name: str, work: Callable[[], None], log: Path, deaths: int = 0) -> None:
        self._jobs[name] = _Job(work, log, _start(name, partial(_work, work), self._hashes, log), deaths)

    def check(self) -> Iterator[str]:
        """Raise what a job raised. Start again each that was killed, and yield its name."""
        for name, job in list(self._jobs.items()):
            if not job.process.connection.poll():
                continue
            del self._jobs[name]
            try:
                error = job.process.connection.recv()
            except (EOFError, OSError):
                _mourn(name, job.process, job.deaths + 1, job.log)
                self._before_restart(name)
                self.start(name, job.work, job.log, job.deaths + 1)
                yield name
            else:
                job.process.join()
                if error:
                    raise error

    def forgive(self) -> None:
        for job in self._jobs.values():
            job.deaths = 0

    def close(self) -> None:
        """Whatever a job must keep is on disk before anyone relies on it, so killing it loses nothing."""
        for job in self._jobs.values():
            job.process.kill()
        while self._jobs:
            self._jobs.popitem()[1].process.join()


class Helper:
    """An object in a process of its own. If that is killed, the object is made anew and the call is made again."""

    def __init__(
        self, make: Callable[..., object], hashes: Mapping[str, str], say: Callable[[str], None], log: Path | None
    ) -> None:
        """`make` is given a function that reaches `say`. Without a `log`, the process writes to stderr."""
        self._start = partial(_start, "the owner's process", partial(_answer, make), hashes, log)
        self._say, self._log = say, log
        self._process: Forked | None = None

    def call(self, method: str, *arguments: Any) -> Any:
        return self.begin(method, *arguments)()

    def begin(self, method: str, *arguments: Any, deaths: int = 0) -> Callable[[], Any]:
        """Start a call, and give the function that waits for its result."""
        process = self._process = self._process or self._start()
        with suppress(ConnectionError):  # Reading tells of the death.
            process.connection.send((method, arguments))

        def result() -> Any:
            try:
                while isinstance(reply := process.connection.recv(), str):
                    self._say(reply)
            except (EOFError, OSError):
                self._process = None
                _mourn("the owner's process", process, deaths + 1, self._log)
                return self.begin(method, *arguments, deaths=deaths + 1)()
            if isinstance(reply, Exception):
                raise reply
            return reply[0]

        return result

    def close(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            process.join()


def _start(name: str, work: Callable[[Connection], None], hashes: Mapping[str, str], log: Path | None) -> Forked:
    copies = [copy for copy in code.held() if copy.digest in hashes.values()]
    for _ in range(MAX_DEATHS):
        with suppress(EOFError, OSError):
            return fork(partial(_live, work, copies, log))
        time.sleep(_DYING_S)
    raise FedledgerError(f"{name} cannot be started, because the process that it forks from keeps dying.")


def _mourn(name: str, process: Forked, deaths: int, log: Path | None) -> None:
    exit_code = process.join()
    if deaths == MAX_DEATHS:
        raise FedledgerError(f"{name} keeps dying, with code {exit_code}." + (f" See {log}." if log else "")) from None


def _live(work: Callable[[Connection], None], copies: list[code.Copy], log: Path | None, parent: Connection) -> None:
    try:
        if log:
            with log.open("ab") as file:
                os.dup2(file.fileno(), 1)
                os.dup2(file.fileno(), 2)
            form = "%(asctime)s %(process)d %(levelname)s %(message)s"
            logging.basicConfig(level=logging.INFO, format=form, force=True)
            logging.info("started")
        code.adopt(copies)
        with code.blamed():
            work(parent)
    except (FedledgerError, OSError) as error:
        if log:
            logging.exception("failed")
        parent.send(error)
    except Exception:
        logging.exception("crashed")
        os._exit(1)


def _work(work: Callable[[], None], parent: Connection) -> None:
    work()
    parent.send(None)


def _answer(make: Callable[..., object], parent: Connection) -> None:
    subject = cache(partial(make, parent.send))
    while True:
        try:
            method, arguments = parent.recv()
        except EOFError:
            return
        parent.send([getattr(subject(), method)(*arguments)])
