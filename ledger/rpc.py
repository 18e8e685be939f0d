"""JSON-RPC to an EVM node."""

import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from pydantic_core import from_json

from ..common.access import Access
from ..common.errors import BadInput, FedledgerError
from .transports import Call, HttpError, transport

BATCH = 200
GAS_BATCH = 5000
"""The most transactions that the local chain's `fedledger_gasUsed` takes."""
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
        self.url = url
        self._stranger = "the gateway does not know this member" if access else "the endpoint does not let us in"
        self._transport = transport(url, timeout_s, access)

    @cached_property
    def chain_id(self) -> int:
        return self.number("eth_chainId")

    @cached_property
    def is_local(self) -> bool:
        with suppress(Refused):
            return self.call("web3_clientVersion") == LOCAL_CLIENT
        return False

    def call(self, method: str, *params: Any) -> Any:
        return _result(self._ask((method, list(params))))

    def batch(self, calls: list[Call]) -> list[Any]:
        """The results of calls that travel together. The node may run them in any order."""
        replies = self._ask(calls)
        results = [_result(reply) for reply in (replies if isinstance(replies, list) else [replies])]
        if len(results) != len(calls):
            raise Refused(f"{len(calls)} calls got {len(results)} answers")
        return results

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
                results += self.batch([(method, [param]) for param in rest])
            except Refused:
                size = len(rest) // 2
        return results

    def _ask(self, calls: Call | list[Call]) -> Any:
        pauses_s = iter(BUSY_PAUSES_S)
        while True:
            try:
                return self._transport.ask(calls)
            except HttpError as error:
                if error.status != 429 or (pause_s := next(pauses_s, None)) is None:
                    return self._failed(error)
                time.sleep(pause_s)
            except (OSError, ValueError) as error:
                raise ChainDown(f"no EVM node answers at {self.url} ({_cause(error)}).") from None

    def _failed(self, error: HttpError) -> Any:
        """The JSON-RPC error that some nodes send under an HTTP error. Any other is raised."""
        status, text = error.status, error.body[:400].decode(errors="replace")
        said = f"HTTP {status}: {' '.join(text.split()) or error.reason}"
        if status in (401, 403):
            raise FedledgerError(f"{self._stranger} ({self.url}, {said}).")
        if status == 413:
            raise Refused(f"the request or its answer is too large ({said})")
        if status < 500 and status != 429:
            with suppress(ValueError):
                return from_json(error.body)
        raise ChainDown(f"the chain at {self.url} is not available ({said}).")


def _cause(error: BaseException) -> str:
    """The innermost error's words, without the wrappers of the HTTP libraries."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    return f"{type(error).__name__}: {error}"


def _result(reply: Any) -> Any:
    if isinstance(reply, dict) and isinstance(error := reply.get("error"), dict):
        raise Refused(str(error.get("message")), error.get("data"))
    if not isinstance(reply, dict) or "result" not in reply:
        raise ChainDown("the chain's answer is not JSON-RPC.")
    return reply["result"]
