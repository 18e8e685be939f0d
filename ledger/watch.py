"""Follows a contract's events as they happen: by polling any node, or from the local chain's stream."""

import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from http.client import HTTPConnection, HTTPException, HTTPResponse
from queue import Empty, SimpleQueue
from urllib.parse import urlsplit

from pydantic_core import from_json

from . import abi
from .contract import Contract
from .logs import Cursor
from .rpc import ChainDown, Refused, Reorganised
from .wallet import POLL_S, patience_s

TIMEOUT_S = 60
FAILED_POLLS = 5
FAILING_S = 10
"""Polls that are slow to fail are given up on after this long, however few they were."""


class Watch:
    """A history that stays current. Events are applied in the thread that calls `wait`, so it needs no locks.

    Only the local chain's own endpoint can `stream`. That is not used with confirmations.
    """

    def __init__(self, contract: Contract, stream: bool = False) -> None:
        self._contract = contract
        self._inbox: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._cursor = Cursor(contract.logs, contract.first_block)
        stream = stream and not contract.confirmations
        self.history = contract.history(None if stream else self._cursor.advance)
        self._poll_at, self._failures, self._failing_since = 0.0, 0, 0.0
        self._socket = self._subscribe() if stream else None

    def post(self, action: Callable[[], object] = lambda: None) -> None:
        """From any thread: have `wait` wake up and call `action`."""
        self._inbox.put(action)

    def wait(self, timeout_s: float) -> None:
        """Take in what has come, first waiting up to `timeout_s` if nothing has.

        On return the history has all that this contract client has sent. Raises `ChainDown`, or `Reorganised` if the
        history holds events that the chain no longer does; it then takes a new watch to go on.
        """
        self._take(timeout_s)
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()
        deadline = time.monotonic() + TIMEOUT_S
        while self.history.position < (written := self._contract.written):
            if not self._socket and self._cursor.block >= written[0]:
                self._contract.written = (0, 0)
                raise Reorganised(f"the chain was reorganised, and our transaction in block {written[0]} is gone.")
            if time.monotonic() > deadline:
                raise ChainDown("the chain has stopped sending events.")
            self._take(POLL_S)

    @contextmanager
    def racing(self) -> Iterator[None]:
        """For a transaction that another may overtake. A refusal is an error only if nothing has happened meanwhile.

        After a lost race the history holds the winner, unless that was reorganised away before it was confirmed.
        """
        position = self.history.position
        try:
            yield
        except Refused:
            logs, head = self._contract.logs, self._contract.rpc.number("eth_blockNumber")
            events = logs.between(position[0], head)
            if not events or events[-1].position <= position:
                raise
            if self._socket:
                self._contract.refresh(self.history)
            else:
                self._read_through(events[-1].position[0])

    def close(self) -> None:
        if self._socket:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)  # The listener closes it.

    def _take(self, timeout_s: float) -> None:
        """Wait for one posted action, or for a poll that finds something."""
        deadline = time.monotonic() + timeout_s
        while self._socket or not self._poll():
            until = deadline if self._socket else min(deadline, self._poll_at)
            try:
                action = self._inbox.get(timeout=max(0, until - time.monotonic()))
            except Empty:
                if until == deadline:
                    return
            else:
                action()
                return

    def _read_through(self, block: int) -> None:
        deadline = time.monotonic() + patience_s(self._contract.confirmations)
        while self._cursor.block < block:
            if time.monotonic() > deadline:
                raise ChainDown(f"block {block} is not getting its confirmations. Is the chain making blocks?")
            time.sleep(max(0, self._poll_at - time.monotonic()))
            self._poll()

    def _poll(self) -> bool:
        """Ask the node if that is due, and say whether there was news."""
        if (started := time.monotonic()) < self._poll_at:
            return False
        try:
            events, self._failures = self._cursor.advance(), 0
        except (ChainDown, Refused) as error:  # Also `Reorganised`, which a node that lags for a moment looks like.
            events, self._failures = [], self._failures + 1
            if self._failures == 1:
                self._failing_since = started
            if self._failures >= FAILED_POLLS or time.monotonic() > self._failing_since + FAILING_S:
                if isinstance(error, Refused):
                    raise ChainDown(f"the chain refuses to be read: {error}") from None
                raise
        self._poll_at = time.monotonic() + POLL_S
        for event in events:
            self.history.apply(event)
        return bool(events)

    def _subscribe(self) -> socket.socket:
        connection = HTTPConnection(urlsplit(url := self._contract.rpc.url).netloc, timeout=TIMEOUT_S)
        try:
            connection.request("GET", f"/logs/{self._contract.address}/{self.history.position[0] + 1}")
            opened, response = connection.sock, connection.getresponse()
        except (OSError, HTTPException) as error:
            raise ChainDown(f"cannot follow the chain at {url}: {error}") from None
        if response.status != 200:
            raise ChainDown(f"cannot follow the chain at {url}: HTTP {response.status}")
        opened.settimeout(None)
        threading.Thread(target=self._listen, args=(response,), daemon=True).start()
        return opened

    def _listen(self, response: HTTPResponse) -> None:
        try:
            with response, suppress(OSError, ValueError):  # The last line may be cut short.
                for line in response:
                    for log in from_json(line):
                        self.post(partial(self.history.apply, abi.event(log)))
        finally:
            self.post(_lost)


def _lost() -> None:
    raise ChainDown("the connection to the chain was lost.")
