"""Replicas and a peer that fail in chosen ways, each in a process of its own."""

import math
import os
import signal
import time

from torch.utils.data import DataLoader

from fedledger.consensus import log
from fedledger.learning.behaviours import Behaviour
from fedledger.learning.tasks import load_task
from fedledger.node.aggregator import Aggregator
from fedledger.node.peer import Peer, attend
from fedledger.privacy.budget import Budget
from support import lies


def until(condition):
    """The first true value of `condition`."""
    deadline = time.monotonic() + 90
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def load_with_a_worker(done):
    assert list(DataLoader([1, 2], num_workers=1, collate_fn=lambda batch: -batch[0])) == [-1, -2]
    done.touch()


class Leader(Aggregator):
    """Fails if it is the first to lead in round 2."""

    def _act(self, current, ballot):
        if current.number == 2 and self.leading and not self.mark.exists():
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
            case "proposes two results":  # Both are right, and differ in how their workings are sealed.
                self._propose_and_stall(current, ballot, [self.settler.propose(current) for _ in range(2)])
            case lie:
                self._propose_and_stall(current, ballot, [getattr(lies, lie)(self.settler, current)])

    def _propose_and_stall(self, current, ballot, results):
        for result in results:
            self._sign(ballot, result, "proposed")
            super()._act(current, ballot)
        signal.pause()


def lead(fault, mark, endpoints, *settings):
    aggregator = Leader(*endpoints.connect(), *settings)
    aggregator.fault, aggregator.mark = fault, mark
    aggregator.run()


class Trap:
    """Makes a folder in whichever process unpickles it."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


class Follower(Aggregator):
    """Lies in round 1, sends what is not plain data in round 2, and withholds its signature in all of them."""

    def _begin(self, current):
        self.done = False
        return super()._begin(current)

    def _act(self, current, ballot):
        if self._raft.term and not self.done:
            if current.number == 1:
                self._sign(ballot, lies.shift_score(self.settler, current), "lied")
                super()._act(current, ballot)
            elif current.number == 2:
                self.outbox.append({"type": "ping", "load": Trap(self.folder / "sprung")})
                until(lambda: not self.outbox)
            self.done = True
            (self.folder / f"done-{current.number}").touch()
        return False


def follow(folder, endpoints, *settings):
    step, outbox = log._SyncObj.step, []

    def never_stand(member):
        member._SyncObj__raftElectionDeadline = math.inf
        member._delay_election = lambda: None
        for message in list(outbox):
            if all(member._SyncObj__transport.send(node, message) for node in member.otherNodes):
                outbox.remove(message)
        step(member)

    log._SyncObj.step = never_stand
    aggregator = Follower(*endpoints.connect(), *settings)
    aggregator.folder, aggregator.outbox = folder, outbox
    aggregator.run()


def aggregate(folder, endpoints, *settings):
    """An honest replica. Its Raft messages are lost while `folder` holds "cut", and it waits while it holds "wait"."""
    send = log._Transport.send
    log._Transport.send = lambda *arguments: not (folder / "cut").exists() and send(*arguments)
    aggregator = Aggregator(*endpoints.connect(), *settings)
    act = aggregator._act
    aggregator._act = lambda *arguments: not (folder / "wait").exists() and act(*arguments)
    aggregator.run()


def take_part(endpoints, key, budget, diary):
    """A peer that notes each training and each upload in `diary`, and is killed at the first of each."""

    def note(event):
        first = not diary.exists() or event not in diary.read_text()
        with diary.open("a") as file:
            print(event, file=file)
        if first:
            die()

    class Noting(Behaviour):
        def act(self, turn):
            change = super().act(turn)
            note("training")
            return change

    federation, watch = endpoints.connect()
    submit = federation.contract.submit
    federation.contract.submit = lambda wallet, number, cid, spent: note(cid) or submit(wallet, number, cid, spent)
    records = load_task(federation.plan, 0).validation()
    peer = Peer(federation, key, records, Budget(budget))
    peer.player.behaviour = Noting()
    attend(federation, watch, [peer])
