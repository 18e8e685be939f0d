"""TLS connections, bounded in number and in time from the moment when they are accepted."""

import asyncio
import socket
import ssl
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..common.errors import FedledgerError

GREETING_S = 10  # For the handshake, and the head of a request with a member's token.
MAX_STRANGERS = 256  # Connections that have not got that far.
MAX_CONNECTIONS = 64  # Of one member.


@dataclass
class _Connection:
    socket: socket.socket
    source: str
    deadline: float
    member: str | None = None


class Listener:
    """At a limit an old connection makes room for the new one, so holding connections open locks nobody out."""

    def __init__(self, host: str, port: int, certificate: Path, key: Path) -> None:
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._tls.minimum_version = ssl.TLSVersion.TLSv1_3
        try:
            self._tls.load_cert_chain(certificate, key)
        except OSError as error:
            raise FedledgerError(f"The gateway cannot use {certificate} with the key {key}: {error}") from None
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            self.socket = socket.create_server((host, port), family=family, backlog=1024, dualstack_ipv6=host == "::")
        except (OSError, OverflowError) as error:
            raise FedledgerError(f"The gateway cannot listen on port {port} of {host}: {error}") from None
        self.socket.setblocking(False)
        self._open: dict[int, _Connection] = {}  # By file descriptor.

    async def serve(self, protocol: Callable[[], asyncio.Protocol]) -> None:
        """Hand each connection to a new `protocol`, until cancelled."""
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._expire())
                while True:
                    try:
                        accepted, source = await asyncio.get_running_loop().sock_accept(self.socket)
                    except OSError:  # The caller has left, or there is no file descriptor to spare.
                        await asyncio.sleep(0.01)
                        continue
                    self._open[accepted.fileno()] = _Connection(accepted, source[0], time.monotonic() + GREETING_S)
                    self._trim(None, MAX_STRANGERS)
                    tasks.create_task(self._shake_hands(accepted, protocol))
                    await asyncio.sleep(0)  # Accepting does not yield while callers are queuing.
        finally:
            for number in list(self._open):
                self._drop(number)

    def grant(self, transport: asyncio.BaseTransport | None, member: str, time_s: float) -> None:
        """Count a connection as a member's, and close it in `time_s` unless it is granted more."""
        raw = transport.get_extra_info("socket") if transport else None
        if raw and (connection := self._open.get(raw.fileno())):
            connection.deadline = time.monotonic() + time_s
            if connection.member != member:
                connection.member = member
                self._trim(member, MAX_CONNECTIONS)

    async def _shake_hands(self, accepted: socket.socket, protocol: Callable[[], asyncio.Protocol]) -> None:
        try:
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await asyncio.get_running_loop().connect_accepted_socket(protocol, accepted, ssl=self._tls)
        except OSError:
            pass  # It is not TLS 1.3, or the caller has left.

    async def _expire(self) -> None:
        while True:
            await asyncio.sleep(0.5)
            for number, connection in list(self._open.items()):
                if connection.deadline < time.monotonic() or connection.socket.fileno() < 0:
                    self._drop(number)

    def _trim(self, member: str | None, limit: int) -> None:
        """Past the limit, the source with the most connections loses the one that is nearest its end."""
        held = {n: each for n, each in self._open.items() if each.member == member and each.socket.fileno() >= 0}
        if len(held) > limit:
            sources = Counter(each.source for each in held.values())
            self._drop(min(held, key=lambda number: (-sources[held[number].source], held[number].deadline)))

    def _drop(self, number: int) -> None:
        with suppress(OSError):  # Its transport sees the end, in whatever state it is, and closes the socket.
            self._open.pop(number).socket.shutdown(socket.SHUT_RDWR)
