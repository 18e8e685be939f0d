"""An object for a helper process."""

import os
import signal

from fedledger.common.errors import BadInput


class Subject:
    def __init__(self, say):
        say("made")
        self.calls = 0

    def count(self):
        self.calls += 1
        return self.calls

    def refuse(self, why):
        raise BadInput(why)

    def pids(self):
        return os.getpid(), os.getppid()

    def die(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def surroundings(self):
        return os.getcwd(), os.environ.get("NEW")  # noqa: PTH109
