"""A `fedledger run` whose processes can be found and killed."""

import re
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import psutil

from fedledger.network.home import Home
from fedledger.network.roster import living

T = TypeVar("T")

PROGRAM = Path(sys.executable).with_name("fedledger")
STALL_S = 300

_WORDS = {"anvil": "--hardfork", "kubo": "--migrate", "fork server": "forkserver"}  # In their command lines.


class Run:
    def __init__(self, folder: Path, rounds: int, *settings: str) -> None:
        self.home, self.log = Home(folder / "run"), folder / "output.log"
        self._command = [PROGRAM, "run", "--home", self.home.path, f"--set=training.rounds={rounds}"]
        self._command += [f"--set={setting}" for setting in settings]
        self._finalized = 0
        self.start()

    def start(self) -> None:
        with self.log.open("ab") as log:
            self.process = psutil.Popen(self._command, stdout=log, stderr=subprocess.STDOUT)

    def close(self) -> None:
        if self.process.poll() is None:
            self.process.terminate()
        self.process.wait()

    def shown(self) -> list[int]:
        """The rounds that the command has called finished, over all its starts."""
        return [int(number) for number in re.findall(r"^round +(\d+)/", self.log.read_text(), re.MULTILINE)]

    def finalized(self) -> int:
        """How many rounds the peers have left behind. The command may be too busy with a restart to say."""
        for path in self.home.path.glob("logs/peers-*.log"):
            with path.open("rb") as log:
                log.seek(max(0, path.stat().st_size - 1000))
                numbers = re.findall(rb"INFO round (\d+): ", log.read())
            self._finalized = max([self._finalized, *(int(number) - 1 for number in numbers)])
        return self._finalized

    def processes(self) -> list[tuple[str, psutil.Process]]:
        """Each living process and its kind. Those whose fork server died are no longer the command's descendants."""
        found: list[tuple[str, psutil.Process]] = [("command", self.process)]
        for card in living(self.home):
            with suppress(psutil.NoSuchProcess):
                found.append((card.role, psutil.Process(card.pid)))
        with suppress(psutil.NoSuchProcess, FileNotFoundError, IndexError):
            pids = re.findall(r"(\d+) INFO started", (self.home.path / "logs" / "owner.log").read_text())
            found.append(("owner", psutil.Process(int(pids[-1]))))
        for child in self.process.children():
            with suppress(psutil.NoSuchProcess):
                line = " ".join(child.cmdline())
                found.append((next((kind for kind, word in _WORDS.items() if word in line), "other"), child))
        return found

    def find(self, kind: str) -> list[psutil.Process]:
        return [process for each, process in self.processes() if each == kind]

    def until(self, what: str, condition: Callable[[], T | None], pause_s: float = 0.01, stall_s: float = STALL_S) -> T:
        """The first true value of `condition`. Exits if the command ends or stalls first."""
        deadline = time.monotonic() + stall_s
        while not (value := condition()):
            if (self.process.poll() is not None and not condition()) or time.monotonic() > deadline:
                last = "\n".join(self.log.read_text().splitlines()[-10:])
                sys.exit(f"the run ended or stalled before {what}. The end of {self.log}:\n{last}")
            time.sleep(pause_s)
        return value
