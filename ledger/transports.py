"""Two ways to carry JSON-RPC: web3's provider, and a bare connection to this machine at a fifth of the cost.

Both raise `OSError` or `ValueError` when no node answers, and `HttpError` for any status but success.
"""

import select
import sys
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from typing import Any
from urllib.parse import urlsplit

from pydantic_core import from_json, to_json

from ..common.access import Access

CONNECT_S = 10
LOOPBACK = ("127.0.0.1", "localhost", "::1")

Call = tuple[str, Sequence[Any]]


@dataclass
class HttpError(Exception):
    status: int
    reason: str
    body: bytes


class Provider:
    """It goes past web3's middleware, which costs ten times the call."""

    def __init__(self, url: str, timeout_s: float, access: Access | None) -> None:
        limit = sys.getrecursionlimit()
        import requests
        from web3 import HTTPProvider

        sys.setrecursionlimit(limit)  # web3's imports raise it so far that deep JSON would overflow the stack.
        session = requests.Session()
        session.trust_env = urlsplit(url).hostname not in LOOPBACK  # No proxy to loopback.
        if access:
            access.configure(session)
        options = {"timeout": (min(CONNECT_S, timeout_s), timeout_s)}
        self._provider: Any = HTTPProvider(url, options, session, exception_retry_configuration=None)
        self._provider.decode_rpc_response = from_json  # It bounds nesting, whatever the recursion limit is.

    def ask(self, calls: Call | list[Call]) -> Any:
        from requests import HTTPError

        provider = self._provider
        try:
            return provider.make_batch_request(calls) if isinstance(calls, list) else provider.make_request(*calls)
        except HTTPError as error:
            response: Any = error.response
            raise HttpError(response.status_code, response.reason, response.content) from None


class Loopback:
    """Plain HTTP over connections that stay open. Threads may share it."""

    def __init__(self, url: str, timeout_s: float) -> None:
        parts = urlsplit(url)
        self._host, self._timeout_s = parts.netloc, timeout_s
        self._path = parts._replace(scheme="", netloc="", fragment="").geturl() or "/"
        self._idle: list[HTTPConnection] = []
        weakref.finalize(self, _close, self._idle)

    def ask(self, calls: Call | list[Call]) -> Any:
        asked = [_request(*each) for each in enumerate(calls)] if isinstance(calls, list) else _request(0, calls)
        reply = from_json(self._post(to_json(asked)))
        if isinstance(reply, list) and all(isinstance(each, dict) and type(each.get("id")) is int for each in reply):
            reply.sort(key=lambda each: each["id"])
        return reply

    def _post(self, body: bytes) -> bytes:
        try:
            connection = self._connection()
            try:
                connection.request("POST", self._path, body, {"Content-Type": "application/json"})
                response = connection.getresponse()
                answer = response.read()
            except BaseException:
                connection.close()
                raise
        except HTTPException as error:
            raise ConnectionError(str(error)) from error
        self._idle.append(connection)
        if response.status != 200:
            raise HttpError(response.status, response.reason, answer)
        return answer

    def _connection(self) -> HTTPConnection:
        try:
            connection = self._idle.pop()
        except IndexError:
            return HTTPConnection(self._host, timeout=self._timeout_s)
        if connection.sock:
            (poll := select.poll()).register(connection.sock, select.POLLIN)
            if poll.poll(0):  # The node has hung up. A closed connection opens again by itself.
                connection.close()
        return connection


def transport(url: str, timeout_s: float, access: Access | None) -> Provider | Loopback:
    parts = urlsplit(url)
    plain = parts.scheme == "http" and parts.hostname in LOOPBACK and not parts.username and not access
    return Loopback(url, timeout_s) if plain else Provider(url, timeout_s, access)


def _request(number: int, call: Call) -> dict[str, Any]:
    return {"jsonrpc": "2.0", "id": number, "method": call[0], "params": call[1]}


def _close(connections: list[HTTPConnection]) -> None:
    for connection in connections:
        connection.close()
