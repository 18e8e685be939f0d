"""Follows a contract's events as they happen."""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue

from websockets.exceptions import WebSocketException
from websockets.sync.client import connect

from . import abi
from .contract import Contract
from .rpc import ChainDown, Refused

TIMEOUT_S = 60


class Watch:
    """A history that stays current. Events are applied in the thread that calls `wait`, so it needs no locks."""

    def __init__(self, contract: Contract, websocket_url: str) -> None:
        self._contract = contract
        self._inbox: SimpleQueue[Callable[[], object]] = SimpleQueue()
        try:
            self._socket = connect(websocket_url, proxy=None, compression=None, max_size=2**24, ping_interval=None)
            subscribe = {"method": "eth_subscribe", "params": ["logs", {"address": contract.address}]}
            self._socket.send(json.dumps({"jsonrpc": "2.0", "id": 1, **subscribe}))
            self._socket.recv(TIMEOUT_S)
        except (OSError, WebSocketException) as error:
            raise ChainDown(f"cannot follow the chain at {websocket_url}: {error}") from None
        self.history = contract.history()  # After subscribing, so that no event falls between the two.
        threading.Thread(target=self._listen, daemon=True).start()

    def post(self, action: Callable[[], object] = lambda: None) -> None:
        """From any thread: have `wait` wake up and call `action`."""
        self._inbox.put(action)

    def wait(self, timeout_s: float) -> None:
        """Take in what has come, first waiting up to `timeout_s` if nothing has.

        On return the history has all that this contract client has sent.
        """
        with suppress(Empty):
            self._inbox.get(timeout=timeout_s)()
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()
        try:
            while self.history.position < self._contract.written:
                self._inbox.get(timeout=TIMEOUT_S)()
        except Empty:
            raise ChainDown("the chain has stopped sending events.") from None

    @contextmanager
    def racing(self) -> Iterator[None]:
        """For a transaction that another may overtake. A refusal is an error only if nothing has happened meanwhile."""
        position = self.history.position
        try:
            yield
        except Refused:
            self._contract.refresh(self.history)
            if self.history.position == position:
                raise

    def close(self) -> None:
        self._socket.close()

    def _listen(self) -> None:
        try:
            with suppress(WebSocketException):
                for message in self._socket:
                    self.post(partial(self.history.apply, abi.event(json.loads(message)["params"]["result"])))
        finally:
            self.post(_lost)


def _lost() -> None:
    raise ChainDown("the connection to the chain was lost.")
