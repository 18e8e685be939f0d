"""Calls to Kubo's API, each bounded in time and memory whatever the server does."""

import ipaddress
import socket
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing
from typing import Any
from urllib.parse import urlsplit

from ipfshttpclient.exceptions import CommunicationError
from ipfshttpclient.http_requests import ClientSync
from multiaddr.exceptions import Error as MultiaddrError

from ..common.access import Access
from ..common.errors import BadInput, FedledgerError
from .held import Held

_READ_BYTES = 2**20
_ERROR_BYTES = 1000
# Kubo enforces a call's time limit itself. A node that has not said so this much later has failed.
_GRACE_S = 1.0
_PAUSES_S = (0.05, 0.1, 0.2, 0.4, 0.8, 1.0, 1.0, 1.0, 1.0)  # While a gateway says that it is asked too often.

Options = Iterable[tuple[str, str]]


class StorageDown(FedledgerError):
    """The IPFS node cannot be reached or has failed. That says nothing about any file."""


class Refused(StorageDown):
    """The node answered a call with an error."""


class _Busy(StorageDown):
    """The gateway asks for a pause."""


class Upload:
    """One file as a multipart body, which is sent without a copy. `boundary` must not occur in `data`."""

    def __init__(self, data: bytes, boundary: str) -> None:
        self.headers = {"Content-Type": f"multipart/form-data; boundary={boundary}"}
        head = f'--{boundary}\r\nContent-Disposition: form-data; name="file"; filename=""\r\n\r\n'
        self._parts = (head.encode(), data, f"\r\n--{boundary}--\r\n".encode())

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._parts)

    def __len__(self) -> int:
        return sum(map(len, self._parts))


class Rpc(ClientSync):
    """ipfshttpclient's transport. The client on top of it would read an answer or an error of any length."""

    def __init__(self, address: str, access: Access | None = None) -> None:
        try:
            super().__init__(_multiaddr(address), "api/v0")
        except (ValueError, MultiaddrError):
            raise BadInput(
                f"{address!r} is not the address of an IPFS node's API. "
                "Write it as http://127.0.0.1:5001 or /ip4/127.0.0.1/tcp/5001."
            ) from None
        if access and not self._base_url.startswith("https://"):
            raise BadInput(f"The gateway's address must start with https://, and {address!r} does not.")
        self._address, self._access = address, access
        self._name = f"The {'gateway' if access else 'IPFS node'} at {address}"
        url = urlsplit(self._base_url)
        self._held = Held(url.hostname, url.port) if url.scheme == "http" and url.hostname and url.port else None
        self.open_session()

    def close(self) -> None:
        self.close_session()
        if self._held:
            self._held.close()

    def held(self, cid: str, timeout_s: float) -> bytes | None:
        """A block, if the node has it at hand and serves it beside its API, as those that fedledger starts do."""
        try:
            return self._held.block(cid, timeout_s + _GRACE_S) if self._held and timeout_s > 0 else None
        except TimeoutError:
            raise StorageDown(f"{self._name} does not answer: nothing after {timeout_s + _GRACE_S:.1f} s") from None

    def call(
        self, command: str, options: Options, max_bytes: int, timeout_s: float, upload: Upload | None = None
    ) -> bytes:
        """The node's answer. One longer than `max_bytes` is cut short, somewhere past that length."""
        params = [*options, ("timeout", f"{timeout_s:.6f}s")]
        for pause_s in _PAUSES_S:
            try:
                return self._attempt(command, params, upload, max_bytes, timeout_s)
            except _Busy:
                time.sleep(pause_s)
        return self._attempt(command, params, upload, max_bytes, timeout_s)

    def _attempt(
        self, command: str, params: list[tuple[str, str]], upload: Upload | None, max_bytes: int, timeout_s: float
    ) -> bytes:
        wait_s = timeout_s + _GRACE_S
        answer: Future[bytes] = Future()

        def receive() -> None:
            try:
                answer.set_result(self._exchange(command, params, upload, max_bytes, wait_s))
            except Exception as error:
                answer.set_exception(error)

        # A socket's timeout starts afresh with every byte, so only a wait from outside bounds the whole.
        threading.Thread(target=receive, name="ipfs", daemon=True).start()
        try:
            return answer.result(wait_s)
        except (OSError, CommunicationError) as error:
            cause = str(error) or f"nothing after {wait_s:.1f} s"
            raise StorageDown(f"{self._name} does not answer: {cause}") from error

    def _exchange(
        self, command: str, params: list[tuple[str, str]], upload: Upload | None, max_bytes: int, timeout_s: float
    ) -> bytes:
        body: Any = upload
        headers = upload.headers if upload else None
        (response,), chunks = self._request(
            "POST", command, params, auth=None, data=body, headers=headers, timeout=timeout_s, chunk_size=_READ_BYTES
        )
        with closing(response):
            return _read(chunks, max_bytes)

    def _make_session(self) -> Any:
        session = super()._make_session()
        session.trust_env = False  # No proxy from the environment.
        if self._access:
            self._access.configure(session)
            session.family = socket.AF_UNSPEC  # Or the scheme becomes https+ip4, which urllib3 does not know as TLS.
        session.hooks["response"].append(self._check_status)  # A hook runs before any redirect is followed.
        adapter: Any = session.adapters["http://"]  # It serves every scheme.
        adapter.poolmanager.connection_pool_kw.pop("strict", None)  # urllib3 2 warns about it.
        return session

    def _check_status(self, response: Any, **_: Any) -> None:
        if response.status_code != 200:
            with closing(response):
                text = _read(response.iter_content(_ERROR_BYTES), _ERROR_BYTES).decode(errors="replace").strip()
            kind = {500: Refused, 429: _Busy}.get(response.status_code, StorageDown)
            raise kind(f"{self._name} answered {response.status_code}: {text}")


def _read(chunks: Iterator[bytes], max_bytes: int) -> bytes:
    parts: list[bytes] = []
    for chunk in chunks:
        parts.append(chunk)
        max_bytes -= len(chunk)
        if max_bytes < 0:
            break
    return b"".join(parts)


def _multiaddr(address: str) -> str:
    if address.startswith("/"):
        return address
    url = urlsplit(address)
    if url.scheme not in ("http", "https") or not url.hostname or not url.port or url.path.strip("/") or url.username:
        raise ValueError(address)
    return f"{tcp_address(url.hostname, url.port)}/{url.scheme}"


def tcp_address(host: str, port: int) -> str:
    """The multiaddr of a port, on a host that is given by name or by IP address."""
    try:
        protocol = f"ip{ipaddress.ip_address(host).version}"
    except ValueError:
        protocol = "dns"
    return f"/{protocol}/{host}/tcp/{port}"
