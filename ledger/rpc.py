"""JSON-RPC to an EVM node, through web3's provider but past its middleware, which costs ten times the call."""

from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

import requests
from web3 import HTTPProvider
from web3.types import RPCEndpoint

from ..common.errors import BadInput, FedledgerError

BATCH = 200


class ChainDown(FedledgerError):
    """The node cannot be reached."""


class Refused(FedledgerError):
    """The node or the contract said no."""

    def __init__(self, message: str, data: Any = None) -> None:
        super().__init__(message)
        self.data = data


class Rpc:
    def __init__(self, url: str, timeout_s: float = 60) -> None:
        if not url.startswith(("http://", "https://")):
            raise BadInput(f"the chain's address should be a URL such as http://127.0.0.1:8545, not {url!r}.")
        session = requests.Session()
        session.trust_env = urlsplit(url).hostname not in ("127.0.0.1", "localhost", "::1")  # No proxy to loopback.
        self.url = url
        self._provider = HTTPProvider(url, {"timeout": timeout_s}, session, exception_retry_configuration=None)

    def call(self, method: str, *params: Any) -> Any:
        return _result(self._ask(self._provider.make_request, RPCEndpoint(method), list(params)))

    def call_each(self, method: str, params: Sequence[Any]) -> list[Any]:
        """The results of one method for each of many single parameters."""
        results = []
        for start in range(0, len(params), BATCH):
            batch = [(method, [param]) for param in params[start : start + BATCH]]
            replies = self._ask(self._provider.make_batch_request, batch)
            results += map(_result, replies if isinstance(replies, list) else [replies])
        return results

    def _ask(self, request: Any, *arguments: Any) -> Any:
        try:
            return request(*arguments)
        except (OSError, ValueError) as error:
            raise ChainDown(f"no EVM node answers at {self.url} ({type(error).__name__}).") from None


def _result(reply: Any) -> Any:
    if not isinstance(reply, dict) or not ("result" in reply or isinstance(reply.get("error"), dict)):
        raise ChainDown("the chain's answer is not JSON-RPC.")
    if "result" not in reply:
        raise Refused(str(reply["error"].get("message")), reply["error"].get("data"))
    return reply["result"]
