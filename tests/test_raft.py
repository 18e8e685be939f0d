"""Real pysyncobj members on loopback. Run as a program, this file is one member, driven through its pipes."""

import json
import os
import pickle
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from io import BytesIO
from pathlib import Path

import psutil
import pysyncobj.journal
import pysyncobj.pickle
import pytest
from pysyncobj.utility import TcpUtility, UtilityException

from fedledger.common.errors import BadInput, FedledgerError
from fedledger.consensus import pickling
from fedledger.consensus.log import MAX_MESSAGE_BYTES, RaftLog

PASSWORD = "password"


def serve(address, others, password, folder):
    made = threading.Event()

    def on_change():
        made.wait()
        print(json.dumps([log.leading, log.term]), flush=True)

    log = RaftLog(address, others, password, Path(folder), lambda text: print(json.dumps(text), flush=True), on_change)
    made.set()
    for line in sys.stdin:
        log.publish(json.loads(line))


class Process:
    """A member in a process of its own. What it knows of the leader comes from `on_change` alone."""

    def __init__(self, address, others, password, folder):
        self.messages, self.leading, self.term = [], False, 0
        command = [sys.executable, __file__, json.dumps([address, others, password, str(folder)])]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.reader = threading.Thread(target=self.read)
        self.reader.start()

    def read(self):
        for line in self.process.stdout:
            if not line.endswith("\n"):
                return
            if isinstance(event := json.loads(line), str):
                self.messages.append(event)
            else:
                self.leading, self.term = event

    def publish(self, message):
        print(json.dumps(message), file=self.process.stdin, flush=True)

    def close(self):
        with self.process:
            self.process.kill()
            self.reader.join()


class Local(RaftLog):
    """A member in this process, whose receiver fails on one message."""

    def __init__(self, *settings):
        self.messages = []
        super().__init__(*settings, self.receive, lambda: None)

    def receive(self, message):
        if message == "fail":
            raise RuntimeError("the receiver failed")
        self.messages.append(message)


class Cluster:
    def __init__(self, folder, stack):
        self.folder, self.stack = folder, stack
        self.move()

    def move(self, size=3):
        with ExitStack() as stack:
            sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(size)]
            self.addresses = [f"127.0.0.1:{each.getsockname()[1]}" for each in sockets]

    def start(self, kind, index, password=PASSWORD):
        others = self.addresses[:index] + self.addresses[index + 1 :]
        member = kind(self.addresses[index], others, password, self.folder / str(index))
        self.stack.callback(member.close)
        return member

    def start_all(self, kind):
        return [self.start(kind, index) for index in range(len(self.addresses))]


@pytest.fixture
def cluster(tmp_path):
    with ExitStack() as stack:
        yield Cluster(tmp_path, stack)


def until(condition, retry=lambda: None):
    for attempt in range(3000):
        if value := condition():
            return value
        if attempt % 100 == 0:
            retry()
        time.sleep(0.005)
    pytest.fail("the members never got there")


def leader_of(members):
    agreed = lambda: len({member.term for member in members}) == 1  # noqa: E731
    return until(lambda: agreed() and next((member for member in members if member.leading), None))


def reaches_all(members, message):
    return until(lambda: all(message in member.messages for member in members), lambda: members[0].publish(message))


def fill(members, count, size=1000):
    for batch in range(count // 20):
        for index in range(20):
            members[index % len(members)].publish(f"{batch} {index}".ljust(size))
        reaches_all(members, f"end of {batch}")


class Mkdir:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("size", [1, 3, 5])
def test_every_member_gets_every_message_in_one_order(cluster, size):
    cluster.move(size)
    members = cluster.start_all(Local)
    leader_of(members)
    messages = ["", "naïve \0 ✓", "plain"]
    for message in messages:
        assert reaches_all(members[::-1], message)
    assert [list(dict.fromkeys(member.messages)) for member in members] == [messages] * size


def test_a_megabyte_gets_through_from_a_follower(cluster):
    members = cluster.start_all(Process)
    leader = leader_of(members)
    assert reaches_all(sorted(members, key=lambda member: member is leader), os.urandom(2**19).hex())


def test_a_message_over_the_limit_is_refused(cluster):
    with pytest.raises(FedledgerError, match="limit"):
        cluster.start(Local, 0).publish("x" * (MAX_MESSAGE_BYTES + 1))


def test_under_one_leader_a_burst_arrives_exactly_once_across_compactions(cluster):
    members = cluster.start_all(Process)
    assert reaches_all(members, "start")
    leader = leader_of(members)
    term, burst = leader.term, [str(index) for index in range(600)]
    for message in burst:
        leader.publish(message)
    reaches_all([leader, *members], "end")
    for member in members:
        assert [message for message in member.messages if message.isdigit()] == burst or member.term != term


def test_a_killed_leader_is_replaced_and_comes_back_after_compaction(cluster):
    members = cluster.start_all(Process)
    leader = leader_of(members)
    assert reaches_all(members, "before")
    leader.close()
    index = members.index(leader)
    members.remove(leader)
    assert leader_of(members).term > leader.term
    fill(members, 300)
    members.append(cluster.start(Process, index))
    assert reaches_all(members[::-1], "after")


def test_the_journal_stays_bounded_and_survives_a_kill_and_new_ports(cluster):
    members = cluster.start_all(Process)
    term = leader_of(members).term
    fill(members, 1000)
    for member in members:
        member.close()
    assert max(path.stat().st_size for path in cluster.folder.glob("*/*")) < 400_000
    cluster.move()
    members = cluster.start_all(Process)
    assert leader_of(members).term > term
    assert reaches_all(members, "after")


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("journal", lambda data: b""),
        ("journal", lambda data: data[:60] + b"\xff" * 2000),
        ("snapshot", lambda data: data[:-5]),
        ("journal.meta", lambda data: pickle.dumps([])),
    ],
)
def test_damaged_files_are_discarded(cluster, name, damage):
    members = cluster.start_all(Local)
    fill(members, 140)
    for member in members:
        member.close()
    for index in (0, 1):
        path = cluster.folder / str(index) / name
        path.write_bytes(damage(path.read_bytes()))
    assert reaches_all(cluster.start_all(Local), "after")


def test_a_member_follows_a_leader_that_lost_the_log(cluster):
    members = cluster.start_all(Local)
    fill(members, 140)
    for member in members:
        member.close()
    for index in (0, 1):
        (cluster.folder / str(index) / "journal").unlink()
    members = [cluster.start(Local, 0), cluster.start(Local, 1)]
    assert reaches_all(members, "without the third")
    assert reaches_all([*members, cluster.start(Local, 2)], "with the third")


def test_a_member_without_a_majority_knows_no_leader(cluster):
    members = cluster.start_all(Process)
    leader = leader_of(members)
    for member in members:
        if member is not leader:
            member.close()
    assert until(lambda: (leader.leading, leader.term) == (False, 0))


def test_a_wrong_password_neither_reads_nor_writes(cluster):
    outsider = cluster.start(Local, 2, "wrong")
    outsider.publish("from outside")
    members = [cluster.start(Process, 0), cluster.start(Process, 1)]
    fill(members, 100)
    assert (outsider.term, outsider.messages) == (0, [])
    assert all("from outside" not in member.messages for member in members)


def test_a_member_listens_on_its_own_address_alone(cluster):
    members = cluster.start_all(Process)
    leader_of(members)
    for member, address in zip(members, cluster.addresses, strict=True):
        sockets = psutil.Process(member.process.pid).net_connections()
        assert [f"{each.laddr.ip}:{each.laddr.port}" for each in sockets if each.status == "LISTEN"] == [address]


def test_what_is_not_text_runs_no_code_and_stops_nothing(cluster, tmp_path):
    sender = cluster.start(Local, 0)
    members = [sender, cluster.start(Process, 1), cluster.start(Process, 2)]
    leader_of(members)
    payload, member = Mkdir(tmp_path / "ran"), sender._member
    pickles = [pickle.dumps(value) for value in (payload, (7, ()), (0, (1, 2)), ["rem", cluster.addresses[1]], 99)]
    for command in [b"", b"\0\xff", *(bytes([kind]) + data for kind in range(5) for data in pickles)]:
        member._applyCommand(command, None)
    assert reaches_all(members, "after the commands")

    wrong = [[], {}, {"type": "append_entries"}, *({"type": "apply_command", "command": each} for each in (7, "\0"))]

    def send():
        for node in member.otherNodes if wrong else ():
            for message in [*wrong, payload]:
                member._SyncObj__transport.send(node, message)
        wrong.clear()

    member.addOnTickCallback(send)
    until(lambda: not wrong)
    assert reaches_all(members, "after the messages")
    assert not (tmp_path / "ran").exists()
    assert all(set(each.messages) == {"after the commands", "after the messages"} for each in members)


def test_a_receiver_that_raises_does_not_stop_the_log(cluster):
    members = cluster.start_all(Local)
    members[0].publish("fail")
    assert reaches_all(members, "after")


def test_admin_commands_are_off(cluster):
    cluster.start(Local, 0)
    with pytest.raises(UtilityException, match="connection lost"):
        TcpUtility(PASSWORD, timeout=10).executeCommand(cluster.addresses[0], ["status"])


def test_pysyncobj_unpickles_plain_data_only(tmp_path):
    pickling.restrict()
    plain = {"entries": [(b"\0", 1, 2)], "flags": {True, None, 0.5}}
    assert pysyncobj.pickle.loads(pysyncobj.journal.dumps(plain)) == plain
    for loads in (pysyncobj.pickle.loads, pysyncobj.journal.loads, lambda data: pysyncobj.pickle.load(BytesIO(data))):
        for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
            with pytest.raises(pickle.UnpicklingError, match="not plain data"):
                loads(pickle.dumps(Mkdir(tmp_path / "ran"), protocol))
    assert not (tmp_path / "ran").exists()


def test_importing_the_log_leaves_the_socket_module_working():
    assert socket.inet_ntop(socket.AF_INET6, socket.inet_pton(socket.AF_INET6, "::1")) == "::1"


def test_bad_settings_are_named(cluster, tmp_path):
    with pytest.raises(BadInput, match="host:port"):
        Local(cluster.addresses[0], ["127.0.0.1"], PASSWORD, tmp_path)
    with pytest.raises(BadInput, match="password"):
        Local(cluster.addresses[0], [], "", tmp_path)
    cluster.start(Local, 0)
    with pytest.raises(FedledgerError, match=f"cannot listen on {cluster.addresses[0]}"):
        Local(cluster.addresses[0], [], PASSWORD, tmp_path)


if __name__ == "__main__":
    serve(*json.loads(sys.argv[1]))
