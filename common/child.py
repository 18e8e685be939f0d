"""Outside programs that cannot outlive the process that started them."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from .errors import FedledgerError

T = TypeVar("T")

# The shell becomes the program, and leaves behind a watcher that reads a pipe from the parent. However the parent
# ends, the pipe closes, and the watcher kills its process group, which holds only itself and the program.
_TETHER = 'exec 3<&0; (exec >&-; read _ <&3; kill -9 0) & exec "$@" </dev/null 3<&- '


class Stopped(FedledgerError):
    """A program ended without being asked to."""


@dataclass(frozen=True)
class Child:
    name: str
    process: subprocess.Popen[bytes]
    log: Path

    def check(self) -> None:
        """Raise, with its last words, if the program has ended."""
        if (code := self.process.poll()) is not None:
            last = "\n".join(self.log.read_text(errors="replace").strip().splitlines()[-5:])
            raise Stopped(f"{self.name} stopped with code {code}. The end of {self.log}:\n{last}")

    def wait_for(self, ready: Callable[[], T | None], timeout_s: float = 60) -> T:
        """The first value other than None that `ready` gives."""
        deadline = time.monotonic() + timeout_s
        while True:
            ended = self.process.poll() is not None  # Asked first, since its end may be what makes it ready.
            if (value := ready()) is not None:
                return value
            if ended:
                self.check()
            if time.monotonic() > deadline:
                raise FedledgerError(f"{self.name} was not ready after {timeout_s:g} s. See {self.log}.")
            time.sleep(0.01)


def tether(
    command: Sequence[str | Path], env: Mapping[str, str], stdout: int, stderr: int | None = None, redirect: str = ""
) -> subprocess.Popen[bytes]:
    """Start a program that is killed, with all that it has started, once its `stdin` closes or this process ends.

    The watcher keeps every descriptor but `stdout`. The shell can `redirect` that one, for the program alone.
    """
    shell = ["/bin/sh", "-c", _TETHER + redirect, "sh", *command]
    return subprocess.Popen(
        shell, stdin=subprocess.PIPE, stdout=stdout, stderr=stderr, env={**os.environ, **env}, start_new_session=True
    )


@contextmanager
def tethered(
    name: str, command: Sequence[str | Path], log: Path, env: Mapping[str, str] | None = None
) -> Iterator[Child]:
    """Run a program for the length of the block, with its output in `log` and `env` added to its environment.

    If the block fails and the program has died, the error is `Stopped`, since the death is the likelier cause.
    """
    with log.open("wb") as output:
        process = tether(command, env or {}, output.fileno(), output.fileno())
    child = Child(name, process, log)
    with process:  # Leaving closes the pipe and waits.
        try:
            yield child
        except (FedledgerError, OSError):
            # A killed program's sockets close before its end can be seen.
            if process.poll() is not None or _stop(process) == -signal.SIGKILL:
                child.check()
            raise
        finally:
            _stop(process)


def _stop(process: subprocess.Popen[bytes]) -> int | None:
    process.terminate()
    deadline = time.monotonic() + 5
    while process.poll() is None and time.monotonic() < deadline:  # `wait` would look ever more seldom.
        time.sleep(0.002)
    return process.returncode
