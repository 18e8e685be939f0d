"""Follows a contract's events as they happen."""

import json
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

from websockets.exceptions import WebSocketException
from websockets.sync.client import connect

from . import abi
from .abi import Event
from .contract import Contract
from .rpc import ChainDown


class Watch:
    """A history that stays current. Events are applied in the thread that calls `wait`, so it needs no locks."""

    def __init__(self, contract: Contract, websocket_url: str) -> None:
        self._inbox: SimpleQueue[Event | Callable[[], None] | ChainDown] = SimpleQueue()
        try:
            self._socket = connect(websocket_url, proxy=None, compression=None, max_size=2**24, ping_interval=None)
            subscribe = {"method": "eth_subscribe", "params": ["logs", {"address": contract.address}]}
            self._socket.send(json.dumps({"jsonrpc": "2.0", "id": 1, **subscribe}))
            self._socket.recv(30)
        except (OSError, WebSocketException) as error:
            raise ChainDown(f"cannot follow the chain at {websocket_url}: {error}") from None
        self.history = contract.history()  # After subscribing, so that no event falls between the two.
        threading.Thread(target=self._listen, daemon=True).start()

    def post(self, action: Callable[[], None]) -> None:
        """From any thread: have `wait` wake up and call `action`."""
        self._inbox.put(action)

    def wait(self, timeout_s: float) -> list[Event]:
        """Take in all that has come, first waiting up to `timeout_s` if nothing has."""
        events = []
        try:
            item = self._inbox.get(timeout=timeout_s)
            while True:
                if isinstance(item, ChainDown):
                    raise item
                if isinstance(item, Event):
                    self.history.apply(item)
                    events.append(item)
                else:
                    item()
                item = self._inbox.get_nowait()
        except Empty:
            return events

    def close(self) -> None:
        self._socket.close()

    def _listen(self) -> None:
        try:
            for message in self._socket:
                self._inbox.put(abi.event(json.loads(message)["params"]["result"]))
        except WebSocketException:
            pass
        finally:
            self._inbox.put(ChainDown("the connection to the chain was lost."))
