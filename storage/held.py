"""Blocks that a node holds already, by the trustless gateway protocol, at a third of the cost of `block/get`."""

import socket
import time
from http.client import HTTPConnection, HTTPException
from typing import Any

from ..common.cid import CHUNK_BYTES

_HEADERS = {"Accept": "application/vnd.ipld.raw", "Cache-Control": "only-if-cached"}


class _Socket(socket.socket):
    """An ordinary timeout would start afresh with every byte."""

    deadline = 0.0

    def recv_into(self, *arguments: Any) -> int:  # pyright: ignore[reportIncompatibleMethodOverride]
        if (left_s := self.deadline - time.monotonic()) <= 0:
            raise TimeoutError
        self.settimeout(left_s)
        return super().recv_into(*arguments)


class Held:
    """Threads may share one."""

    def __init__(self, host: str, port: int) -> None:
        self._address = host, port
        self._idle: list[HTTPConnection] = []

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def block(self, cid: str, timeout_s: float) -> bytes | None:
        """None unless the node hands it over, since only the API says why not. Raises `TimeoutError`."""
        deadline = time.monotonic() + timeout_s
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = HTTPConnection(*self._address)
        try:
            line: Any = connection.sock or _Socket(fileno=socket.create_connection(self._address, timeout_s).detach())
            connection.sock, line.deadline = line, deadline
            line.settimeout(timeout_s)
            connection.request("GET", f"/ipfs/{cid}", headers=_HEADERS)
            with connection.getresponse() as response:
                if response.length is None or response.length > CHUNK_BYTES:
                    raise HTTPException("not a block")
                body = response.read()
        except (OSError, HTTPException) as error:
            connection.close()
            if isinstance(error, TimeoutError):
                raise
            return None
        self._idle.append(connection)
        return body if response.status == 200 else None
