"""JSON-RPC to an EVM node, through web3's provider but past its middleware, which costs ten times the call."""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import requests
from web3 import HTTPProvider
from web3.types import RPCEndpoint

from ..common.access import Access
from ..common.errors import BadInput, FedledgerError

BATCH = 200
CONNECT_S = 10
BUSY_PAUSES_S = (0.1, 0.2, 0.4, 0.8, 1.6)
LOCAL_CLIENT = "fedledger"
"""How the local chain answers `web3_clientVersion`."""


class ChainDown(FedledgerError):
    """The node cannot be reached, or cannot work. Trying again later may help."""


class Reorganised(ChainDown):
    """Events that were taken as final are no longer on the chain."""


class Refused(FedledgerError):
    """The node or the contract said no."""

    def __init__(self, message: str, data: Any = None) -> None:
        super().__init__(message)
        self.data = data


class Rpc:
    def __init__(self, url: str, timeout_s: float = 60, access: Access | None = None) -> None:
        if not url.startswith(("http://", "https://")):
            raise BadInput(f"the chain's address should be a URL such as http://127.0.0.1:8545, not {url!r}.")
        session = requests.Session()
        session.trust_env = urlsplit(url).hostname not in ("127.0.0.1", "localhost", "::1")  # No proxy to loopback.
        if access:
            access.configure(session)
        self.url = url
        self._stranger = "the gateway does not know this member" if access else "the endpoint does not let us in"
        options = {"timeout": (min(CONNECT_S, timeout_s), timeout_s)}
        self._provider = HTTPProvider(url, options, session, exception_retry_configuration=None)

    def call(self, method: str, *params: Any) -> Any:
        return _result(self._ask(self._provider.make_request, RPCEndpoint(method), list(params)))

    def number(self, method: str, *params: Any) -> int:
        return int(self.call(method, *params), 16)

    def call_each(self, method: str, params: Sequence[Any]) -> list[Any]:
        """The results of one method for each of many single parameters, in batches as large as the node takes."""
        results, size = [], BATCH
        while rest := params[len(results) : len(results) + size]:
            if len(rest) == 1:
                results.append(self.call(method, rest[0]))
                continue
            try:
                replies = self._ask(self._provider.make_batch_request, [(method, [param]) for param in rest])
                results += [
                    _result(reply) for reply in (replies if isinstance(replies, list) and replies else [replies])
                ]
            except Refused:
                size = len(rest) // 2
        return results

    def _ask(self, request: Any, *arguments: Any) -> Any:
        pauses_s = iter(BUSY_PAUSES_S)
        while True:
            try:
                return request(*arguments)
            except requests.HTTPError as error:
                response: Any = error.response
                if response.status_code != 429 or (pause_s := next(pauses_s, None)) is None:
                    return self._failed(response)
                time.sleep(pause_s)
            except (OSError, ValueError) as error:
                raise ChainDown(f"no EVM node answers at {self.url} ({_cause(error)}).") from None

    def _failed(self, response: requests.Response) -> Any:
        """The JSON-RPC error that some nodes send under an HTTP error. Any other is raised."""
        status = response.status_code
        said = f"HTTP {status}: {' '.join(response.text[:400].split()) or response.reason}"
        if status in (401, 403):
            raise FedledgerError(f"{self._stranger} ({self.url}, {said}).")
        if status == 413:
            raise Refused(f"the request or its answer is too large ({said})")
        if status < 500 and status != 429:
            with suppress(ValueError):
                return response.json()
        raise ChainDown(f"the chain at {self.url} is not available ({said}).")


def _cause(error: BaseException) -> str:
    """The innermost error's words, without the wrappers of requests and urllib3."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    return f"{type(error).__name__}: {error}"


def _result(reply: Any) -> Any:
    if isinstance(reply, dict) and isinstance(error := reply.get("error"), dict):
        raise Refused(str(error.get("message")), error.get("data"))
    if not isinstance(reply, dict) or "result" not in reply:
        raise ChainDown("the chain's answer is not JSON-RPC.")
    return reply["result"]
