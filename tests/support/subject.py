"""An object for a helper process."""

import os
import signal
from multiprocessing.connection import Connection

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

    def die_while_answering(self, mark):
        if not mark.exists():
            mark.touch()
            Connection._send_bytes = lambda parent, _: parent._send(b"\0\0\1\0half") or self.die()
        return "whole"

    def surroundings(self):
        return os.getcwd(), os.environ.get("NEW")  # noqa: PTH109
