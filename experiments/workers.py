"""Runs jobs in processes of their own, on this machine or on a Ray cluster. A job that crashes takes no other along."""

import traceback
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from itertools import islice
from multiprocessing.connection import Connection, wait
from typing import Any

from ..common import code
from ..common.errors import BadInput, FedledgerError
from ..network.cluster import connected
from ..network.forkserver import Forked, fork, preload

QUEUED = 1000  # Jobs that a Ray cluster is given at a time.


@dataclass(frozen=True)
class Job:
    function: str
    """As `module.name` in this package, so that only workers import what trains."""
    arguments: tuple[Any, ...]


@dataclass(frozen=True)
class Failure:
    cause: str
    trace: str = ""
    bad_input: bool = False


Workers = Callable[[Mapping[Any, Job]], Iterator[tuple[Any, Any]]]
"""From named jobs to their results or failures, as they come."""


def perform(job: Job) -> Any:
    module, _, name = job.function.partition(".")
    try:
        with code.blamed():
            return getattr(import_module(f"{__package__}.{module}"), name)(*job.arguments)
    except FedledgerError as error:
        return Failure(str(error), traceback.format_exc(), isinstance(error, BadInput))
    except (Exception, SystemExit) as error:
        return Failure(f"{type(error).__name__}: {error}", traceback.format_exc())


@contextmanager
def local_workers(count: int) -> Iterator[Workers]:
    processes: dict[Connection, Forked] = {}

    def start() -> Connection:
        process = fork(_serve)
        processes[process.connection] = process
        return process.connection

    def stop(connection: Connection) -> int | None:
        (process := processes.pop(connection)).kill()
        return process.join()

    def run(jobs: Mapping[str, Job]) -> Iterator[tuple[str, Any]]:
        waiting, busy = deque(jobs), dict[Any, str]()
        while waiting or busy:
            while waiting and len(busy) < count:
                connection = next((each for each in processes if each not in busy), None) or start()
                busy[connection] = name = waiting.popleft()
                with suppress(ConnectionError):  # Reading tells of the death.
                    connection.send(jobs[name])
            ready: Any = wait(busy)[0]
            try:
                result = ready.recv()
            except (EOFError, ConnectionError):
                result = Failure(f"its process died with code {stop(ready)}")
            yield busy.pop(ready), result

    preload(f"{__package__}.cell", f"{__package__}.retraining")
    try:
        yield run
    finally:
        for connection in list(processes):
            stop(connection)


def _serve(parent: Connection) -> None:
    while True:
        parent.send(perform(parent.recv()))


@contextmanager
def ray_workers(address: str) -> Iterator[Workers]:
    def run(jobs: Mapping[str, Job]) -> Iterator[tuple[str, Any]]:
        waiting, busy = iter(jobs), {}
        while busy := busy | {remote.remote(jobs[name]): name for name in islice(waiting, QUEUED - len(busy))}:
            ready = ray.wait(list(busy))[0][0]
            try:
                result = ray.get(ready)
            except ray.exceptions.RayError as error:
                result = Failure(f"its process died on Ray ({type(error).__name__})", str(error))
            yield busy.pop(ready), result

    with connected(address) as ray:
        remote = ray.remote(num_cpus=1, max_retries=1)(perform)  # Once more, as its node may have gone.
        yield run
