"""A broadcast among the aggregators, ordered by Raft (pysyncobj).

The log has no state of its own, and nothing in it is believed without a signature. A member that was away may miss
messages or see them twice. This file reaches into pysyncobj's private parts, so its version is pinned.
"""

import _socket
import logging
import os
import re
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

from pysyncobj import SyncObj, SyncObjConf
from pysyncobj.dns_resolver import globalDnsResolver
from pysyncobj.journal import FileJournal
from pysyncobj.monotonic import monotonic  # Its clock, which drifts away from `time.monotonic`.
from pysyncobj.poller import POLL_EVENT_TYPE
from pysyncobj.transport import TCPTransport

from ..common.errors import BadInput, FedledgerError
from . import pickling

# Importing pysyncobj replaces this, for the whole process, with a version that fails on anything but Windows.
socket.inet_ntop = _socket.inet_ntop

MAX_MESSAGE_BYTES = 2**22

_MESSAGE = b"\0"  # pysyncobj's mark for an ordinary command. Here UTF-8 follows it, not a pickled call.
_NO_OP = b"\1"
_TICK_S = 0.01
_HEARTBEAT_S = 0.1
_PING_S = 1.0
_LOOK_UP_S = 2.0
_SETTINGS = {
    "autoTick": False,
    "useFork": False,
    "appendEntriesUseBatch": False,
    "appendEntriesBatchSizeBytes": 2**24,  # Its way of splitting a longer command is broken.
    "appendEntriesPeriod": _HEARTBEAT_S,
    "raftMinTimeout": 0.35,
    "raftMaxTimeout": 0.6,
    "leaderFallbackTimeout": 1.0,
    "connectionRetryTime": 0.05,
    "sendBufferSize": 2**20,
    "recvBufferSize": 2**17,
    "commandsQueueSize": 1000,
    "logCompactionMinEntries": 128,
}

_logger = logging.getLogger(__name__)


class RaftLog:
    """One member of the log, listening on `address` (host:port) alone and keeping its journal in `folder`.

    `on_message` gets each committed message, this member's own too. `on_change` is called when the leader or the term
    changes. Both run on the log's thread, perhaps before the constructor returns, and must be quick.
    """

    def __init__(
        self,
        address: str,
        others: Sequence[str],
        password: str,
        folder: Path,
        on_message: Callable[[str], None],
        on_change: Callable[[], None],
    ) -> None:
        for member in (address, *others):
            if not (match := re.fullmatch(r"[^\s/]+:(\d{1,5})", member)) or not 0 < int(match[1]) < 2**16:
                raise BadInput(f"{member!r} is not the address of a Raft member. Write it as host:port.")
        if not password:
            raise BadInput("The Raft log needs a password, the same on every aggregator.")
        pickling.restrict()
        conf = SyncObjConf(password=password, bindAddress=address, **_files(folder), **_SETTINGS)
        self._address = address
        self._member = _SyncObj(address, others, conf, on_message, self._note_leader)
        self._on_change = on_change
        self._view: tuple[str | None, int] = (None, 0)
        self._closed = False
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._run, name="raft", daemon=True)
        self._thread.start()
        threading.Thread(target=self._follow_names, args=(others,), name="raft-names", daemon=True).start()

    @property
    def leading(self) -> bool:
        return self._view[0] == self._address

    @property
    def term(self) -> int:
        """The leader's term, or 0 while no leader is known."""
        return self._view[1]

    def publish(self, message: str) -> None:
        """Send a message to every member, without waiting. It may be lost when the leader changes."""
        data = message.encode()
        if len(data) > MAX_MESSAGE_BYTES:
            raise FedledgerError(f"A Raft message has {len(data):,} bytes, and the limit is {MAX_MESSAGE_BYTES:,}.")
        with self._lock:
            if not self._closed:
                self._member._applyCommand(_MESSAGE + data, None)

    def close(self) -> None:
        with self._lock:
            if not self._closed:
                self._closed = True
                self._member.wake()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _follow_names(self, others: Sequence[str]) -> None:
        """A member may come back at another IP address. pysyncobj would look again after 10 min, and block to do so."""
        resolver: Any = globalDnsResolver()
        while not self._closed:
            for host in {other.rpartition(":")[0] for other in others}:
                with suppress(OSError):
                    resolver._DnsCachingResolver__cache[host] = (monotonic(), [socket.gethostbyname(host)])
            time.sleep(_LOOK_UP_S)

    def _run(self) -> None:
        while not self._closed:
            try:
                self._member.step()
            except Exception:
                _logger.exception("A step of the Raft log failed.")
                time.sleep(_TICK_S)
        self._view = (None, 0)
        with self._lock:
            self._member.stop()

    def _note_leader(self) -> None:
        leader = self._member._getLeader()
        if (view := (leader.id, self._member.raftCurrentTerm) if leader else (None, 0)) != self._view:
            self._view = view
            self._on_change()


class _SyncObj(SyncObj):
    """A member that applies text and nothing else. Python mangles `self.__name` here just as it does in SyncObj."""

    def __init__(
        self,
        address: str,
        others: Sequence[str],
        conf: Any,
        on_message: Callable[[str], None],
        on_tick: Callable[[], None],
    ) -> None:
        super().__init__(address, others, conf, transportClass=_Transport)
        self._on_message = on_message
        self._rank = sum(other > address for other in others)
        self._delay_election()
        self.addOnTickCallback(on_tick)
        poller: Any = self._poller
        poll = poller.poll
        poller.poll = lambda _: poll(self._quiet_s())  # A tick ends with this wait, and only then is its length known.

    def step(self) -> None:
        if not self.hasQuorum:
            self._delay_election()
        self.doTick()

    def wake(self) -> None:
        self.__pipeNotifier.notify()

    def _quiet_s(self) -> float:
        """How long there is nothing to do, unless a message comes."""
        if not self.hasQuorum:
            return _TICK_S
        if not self.otherNodes and self.raftLastApplied < self.__raftLog[-1][1]:
            return 0  # Alone, it has no acknowledgement to wake it.
        due = self.__newAppendEntriesTime if self._isLeader() else self.__raftElectionDeadline
        return min(max(0, due - monotonic()) + 0.001, 2 * _HEARTBEAT_S)

    def stop(self) -> None:
        self.destroy()
        pipe: Any = self.__pipeNotifier
        os.close(pipe._PipeNotifier__pipeR)
        os.close(pipe._PipeNotifier__pipeW)

    def _delay_election(self) -> None:
        """Members stand one after another once a majority is connected: at once, unless a leader may be in office."""
        self.__raftElectionDeadline = monotonic() + (0.25 if self.raftCurrentTerm else 0) + 0.05 * self._rank

    def __onMessageReceived(self, node: Any, message: Any) -> None:
        try:
            command = message.get("command", b"")
            if not isinstance(command, bytes) or len(command) > len(_MESSAGE) + MAX_MESSAGE_BYTES:
                return  # The leader would append it, and no follower could store it.
            if message["type"] == "append_entries" and message["term"] >= self.raftCurrentTerm:
                self._make_way(message.get("prevLogIdx"))
            sent_up_to = self.__raftNextIndex.get(node, 0)
            super().__onMessageReceived(node, message)
            if message.get("success") and self._isLeader():
                # pysyncobj goes back to each acknowledged entry. In a burst it would resend, or skip to a snapshot.
                self.__raftNextIndex[node] = max(self.__raftNextIndex[node], sent_up_to)
        except Exception:
            _logger.exception("A Raft message from %s was dropped.", node)

    def _make_way(self, index: int | None) -> None:
        """Prepare for a leader that rewrites all after `index`, as one may whose majority lost their journals."""
        if index is None:
            return
        if index < self.__raftLog[0][1]:
            Path(str(self.conf.fullDumpFile)).unlink(missing_ok=True)
            self.__raftLog.clear()
            self.__raftLog.add(_NO_OP, 1, 0)
            self.__lastSerializedEntry = None
            index = 1
        self.__raftLastApplied = min(self.__raftLastApplied, index)
        self.__raftCommitIndex = min(self.__raftCommitIndex, index)

    def __doApplyCommand(self, command: bytes) -> None:
        """A command that raised would be tried for ever, and one of another type could change the membership."""
        try:
            if command.startswith(_MESSAGE):
                self._on_message(command[1:].decode())
        except Exception:
            _logger.exception("A command in the Raft log was skipped.")


class _Transport(TCPTransport):
    _next_ping = 0.0

    def tryGetReady(self) -> None:
        try:
            server: Any = self._server
            server.bind()
        except OSError as error:
            self.destroy()
            raise FedledgerError(f"The Raft log cannot listen on {self._selfNode}: {error.strerror}.") from None
        self._ready = True

    def send(self, node: Any, message: object) -> bool:
        """Also finish a long message as soon as the socket has room, rather than at the next heartbeat."""
        sent = super().send(node, message)
        if sent and (connection := self._connections[node]).getSendBufferSize():
            events = POLL_EVENT_TYPE.READ | POLL_EVENT_TYPE.WRITE | POLL_EVENT_TYPE.ERROR
            self._syncObj._poller.subscribe(connection.fileno(), connection._TcpConnection__processConnection, events)
        return sent

    def _onTick(self) -> None:
        """Also ping, or the silent connection between two followers is dropped just when an election needs it."""
        super()._onTick()
        if time.monotonic() > self._next_ping:
            self._next_ping = time.monotonic() + _PING_S
            for node in self._nodes:
                self.send(node, {"type": "ping"})

    def _onIncomingMessageReceived(self, conn: Any, message: object) -> None:
        """After the exchange of keys a caller must name a member. That turns away admin commands and onlookers."""
        if conn.sendRandKey and not (isinstance(message, str) and message in self._nodeAddrToNode):
            conn.disconnect()
        else:
            super()._onIncomingMessageReceived(conn, message)


def _files(folder: Path) -> dict[str, object]:
    """The settings that keep the log in `folder`. What an earlier run left there is discarded unless it is whole."""
    folder.mkdir(parents=True, exist_ok=True)
    journal, snapshot = folder / "journal", folder / "snapshot"
    if not _whole(journal, snapshot):
        for path in (journal, folder / "journal.meta", snapshot):
            path.unlink(missing_ok=True)
    return {"journalFile": str(journal), "fullDumpFile": str(snapshot), "serializer": _save, "deserializer": _load}


def _whole(path: Path, snapshot: Path) -> bool:
    with suppress(Exception):
        journal = FileJournal(str(path))
        journal._destroy()  # Its entries, each (command, index, term), are in memory now.
        entries: Any = journal[:]
        starts = _load(str(snapshot))[:2] == (entries[1], entries[0]) if snapshot.exists() else entries[0][1] == 1
        ordered = all(a[1] + 1 == b[1] and a[2] <= b[2] for a, b in pairwise(entries))
        return starts and ordered and entries[-1][2] <= journal.getCurrentTerm() and journal.getRaftCommitIndex() > 0
    return False


def _save(path: str, snapshot: tuple[object, ...]) -> None:
    """A snapshot is the last two entries. pysyncobj's own would let a leader set any attribute of a follower."""
    Path(path).write_bytes(pickling.dumps(snapshot[:2]))


def _load(path: str) -> tuple[object, ...]:
    last, previous = pickling.loads(Path(path).read_bytes())
    return last, previous, ()
