"""The process that all others fork from, so that torch is imported once and its memory is shared.

It imports nothing heavy itself, so it can be started before anything else. Unlike multiprocessing's server, it never
runs the caller's script, can be told of more modules later, and ends with its parent even in the middle of an import.
"""

import gc
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle
from signal import SIGKILL

from ..common.child import tether

ENVIRONMENT = {
    "PYTHONSAFEPATH": "1",
    # The processes share the cores, and threads that wait for each other would waste them.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_WAIT_POLICY": "passive",
    # glibc reuses buffers instead of mapping them afresh at every training step. Larger ones would fragment its heap.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**27),
    "THP_MEM_ALLOC_ENABLE": "1",  # Torch asks for huge pages, which makes those mappings cheap.
}
STEWARD = f"{__package__}.steward"
"""What the first process of a local run needs."""


class _Server:
    def __init__(self) -> None:
        self.requests, theirs = Pipe()
        with theirs:
            self.process = tether(
                [sys.executable, "-c", f"from {__name__} import serve; serve(4)"],
                ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                redirect="4>&1 >&2",  # What a user's code prints is no result.
                stdout=theirs.fileno(),
            )

    @contextmanager
    def asking(self) -> Iterator[Connection]:
        """A server whose answer went unread is given up. It then ends, and its children go on."""
        with _lock:
            try:
                yield self.requests
            except BaseException:
                self.requests.close()
                raise


_lock = threading.RLock()
_servers: list[_Server] = []  # Each keeps the tether of its children.
_modules: dict[str, None] = {}
os.register_at_fork(after_in_child=_servers.clear)


def preload(*modules: str) -> None:
    """Have the server import these while the caller goes on. One that fails is left to the job that needs it."""
    _modules.update(dict.fromkeys(modules))
    with suppress(OSError), _server().asking() as requests:
        requests.send(("import", list(_modules)))


def _server() -> _Server:
    with _lock:
        if not _servers or _servers[-1].requests.closed or _servers[-1].process.poll() is not None:
            _servers.append(_Server())
        return _servers[-1]


@dataclass(frozen=True)
class Forked:
    pid: int
    connection: Connection
    """It closes when the process ends, even if the server has died before."""
    server: _Server

    def kill(self) -> None:
        """Unless it has ended, when its number may be another's."""
        if not self._has_ended(0):
            with suppress(ProcessLookupError):
                os.kill(self.pid, SIGKILL)

    def join(self) -> int | None:
        """Wait for a process that is on its way out. Only a server that still lives knows its exit code."""
        with self.connection:
            self._has_ended(None)
        with suppress(EOFError, OSError), self.server.asking() as requests:
            requests.send(("wait", self.pid))
            return requests.recv()
        return None

    def _has_ended(self, timeout_s: float | None) -> bool:
        """It drops all that is unread, which may be half a message."""
        with suppress(ConnectionError):
            while self.connection.poll(timeout_s):
                if not os.read(self.connection.fileno(), 2**16):
                    break
            else:
                return False
        return True


def fork(work: Callable[[Connection], object]) -> Forked:
    """A process that calls `work` with its end of the connection, in this process's folder and environment.

    It ignores Ctrl-C, and ends with this process. Raises `EOFError` or `OSError` if the server dies meanwhile.
    """
    preload()
    ours, theirs = Pipe()
    with theirs, (server := _server()).asking() as requests:
        requests.send(("fork", (os.getcwd(), sys.path, os.environ | ENVIRONMENT)))  # noqa: PTH109
        send_handle(requests, theirs.fileno(), server.process.pid)
        forked = Forked(requests.recv(), ours, server)
    with suppress(ConnectionError):  # Reading tells of the death.
        ours.send(work)
    return forked


def serve(descriptor: int) -> None:
    gc.disable()  # Imports make little garbage, and looking for it takes a third of their time.
    os.set_inheritable(descriptor, False)
    with Connection(descriptor) as requests, suppress(EOFError, OSError):
        while True:
            match requests.recv():
                case "import", modules:
                    for module in modules:
                        with suppress(Exception):
                            import_module(module)
                case "wait", pid:
                    requests.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
                case "fork", surroundings:
                    with Connection(recv_handle(requests)) as connection:
                        gc.freeze()  # Or each child would copy the pages that its collector visits.
                        if not (pid := os.fork()):
                            requests.close()
                            _live(connection, *surroundings)
                    requests.send(pid)
    os._exit(0)


def _live(connection: Connection, folder: str, path: list[str], environment: dict[str, str]) -> None:
    code = 1
    try:
        gc.enable()
        # A worker that a user's code starts must not hide this process's death.
        os.set_inheritable(connection.fileno(), False)
        os.register_at_fork(after_in_child=connection.close)
        os.chdir(folder)
        sys.path[:] = path
        os.environ.clear()
        os.environ.update(environment)
        with suppress(EOFError, ConnectionError):  # The parent has lost interest.
            connection.recv()(connection)
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(code)  # No thread that the work left behind may keep the parent waiting.
