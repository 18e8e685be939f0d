"""A replica that fails in a chosen way, if it is the first to lead in round 2."""

import os
import signal

from fedledger.node.aggregator import Aggregator
from support import lies


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


class Faulty(Aggregator):
    def _act(self, current, ballot):
        if current.number == 2 and self._leading and not self.mark.exists():
            self.mark.write_text(self._wallet.address)
            self._fail(current, ballot)
        return super()._act(current, ballot)

    def _fail(self, current, ballot):
        match self.fault:
            case "killed before proposing":
                die()
            case "killed before publishing":
                self._raft.publish = die
            case "killed before finalizing":
                self._contract.finalize = die
            case "stalls":  # Raft's thread goes on sending heartbeats, and drops what others publish.
                self._raft._member._checkCommandsToApply = lambda: None
                signal.pause()
            case lie:
                self._sign(ballot, getattr(lies, lie)(self.settler, current), "lied")
                super()._act(current, ballot)
                signal.pause()


def aggregate(endpoints, key, reader_key, cluster, fault, mark):
    aggregator = Faulty(*endpoints.connect(), key, reader_key, cluster)
    aggregator.fault, aggregator.mark = fault, mark
    aggregator.run()
