"""Runs jobs in processes of their own, on this machine or on a Ray cluster. A job that crashes takes no other along."""

import logging
import os
import subprocess
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from itertools import islice
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

from ..common import code
from ..common.errors import BadInput, FedledgerError
from ..network.forkserver import ENVIRONMENT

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
    """New interpreters, since multiprocessing's would run the caller's script again."""
    processes: dict[Connection, subprocess.Popen[bytes]] = {}

    def start() -> Connection:
        ours, theirs = Pipe()
        with theirs:
            processes[ours] = subprocess.Popen(
                [sys.executable, "-c", f"from {__name__} import serve; serve({theirs.fileno()})"],
                stdin=subprocess.PIPE,
                stdout=2,  # What a user's code prints is no result.
                env=os.environ | ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(sys.path)},
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        return ours

    def stop(connection: Connection) -> int:
        with connection, processes.pop(connection) as process:
            process.kill()
        return process.returncode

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

    try:
        yield run
    finally:
        for connection in list(processes):
            stop(connection)


def serve(descriptor: int) -> None:
    """A local worker's life. It ends with its parent, however that ends, and Anvil ends with it."""
    threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
    os.set_inheritable(descriptor, False)
    with Connection(descriptor) as connection, suppress(EOFError, ConnectionError):
        while True:
            connection.send(perform(connection.recv()))


@contextmanager
def ray_workers(address: str) -> Iterator[Workers]:
    try:
        import ray
        from ray.exceptions import RayError
    except ImportError:
        raise BadInput("--ray needs Ray. Install it with: pip install 'fedledger[ray]'") from None
    remote: Any = ray.remote(num_cpus=1, max_retries=1)(perform)  # Once more, as its node may have gone.

    def run(jobs: Mapping[str, Job]) -> Iterator[tuple[str, Any]]:
        waiting, busy = iter(jobs), {}
        while busy := busy | {remote.remote(jobs[name]): name for name in islice(waiting, QUEUED - len(busy))}:
            ready = ray.wait(list(busy))[0][0]
            try:
                result = ray.get(ready)
            except RayError as error:
                result = Failure(f"its process died on Ray ({type(error).__name__})", str(error))
            yield busy.pop(ready), result

    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR, runtime_env={"env_vars": ENVIRONMENT})
    except (ConnectionError, ValueError) as error:
        raise BadInput(f"there is no Ray cluster at {address}: {error}") from None
    try:
        yield run
    finally:
        ray.shutdown()
