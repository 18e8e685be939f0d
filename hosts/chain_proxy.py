"""The chain as members see it: ordinary methods only, and nothing of the URL behind them."""

import asyncio
import json
import re
import time
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from aiohttp import web

from ..ledger.endpoint import METHODS
from ..ledger.rpc import BATCH
from .allowance import Allowance, too_many

MAX_ANSWER_BYTES = 32 * 2**20
_TIMEOUT_S = 60
_HEAD_AGE_S = 0.05
_RUNS_CODE = ("eth_call", "eth_estimateGas")
_RUN_TOKENS = 100
_BYTES_A_TOKEN = 4096  # JSON is costly to parse.


class _Declined(Exception):
    """A JSON-RPC error: its code and its message."""


class ChainProxy:
    def __init__(self, url: str) -> None:
        self._url = url
        parts = urlsplit(url)
        keys = re.findall(r"[\w-]{16,}", f"{parts.path} {parts.query} {parts.password}")
        self._secrets = [secret.encode() for secret in (url, *keys)]
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),  # A shared limit would let one member starve the others.
            timeout=aiohttp.ClientTimeout(total=_TIMEOUT_S, sock_connect=10),
            trust_env=parts.hostname not in ("127.0.0.1", "localhost", "::1"),
        )
        self._head: asyncio.Task[dict[str, Any] | web.HTTPException] | None = None
        self._head_asked = 0.0

    async def close(self) -> None:
        await self._session.close()

    async def answer(self, body: bytes, allowance: Allowance) -> bytes:
        allowance.spend(len(body) // _BYTES_A_TOKEN)
        asked = None
        try:
            asked = json.loads(body)
            batch = isinstance(asked, list)
            if batch and not 0 < len(asked) <= BATCH:
                raise _Declined(-32600, f"a batch holds 1 to {BATCH} calls")
            calls = [_rebuilt(call) for call in (asked if batch else [asked])]
            allowance.spend(len(calls) - 1)
            if not batch and calls[0]["method"] == "eth_blockNumber":
                return json.dumps(await self._block_number() | {"id": calls[0]["id"]}).encode()
            if (runs := sum(call["method"] in _RUNS_CODE for call in calls)) > 1:
                raise _Declined(-32600, "a batch holds at most one call that runs code")
            allowance.spend(runs * _RUN_TOKENS)
            answer = await self._post(calls if batch else calls[0])
        except (ValueError, RecursionError):
            raise web.HTTPBadRequest(text="The request is not JSON.") from None
        except _Declined as declined:
            error = dict(zip(("code", "message"), declined.args, strict=True))
            return json.dumps({"jsonrpc": "2.0", "id": _id(asked), "error": error}).encode()
        if any(call["method"].startswith("eth_send") for call in calls):
            self._head = None  # The sender must see the block that holds its transaction.
        return answer

    async def _block_number(self) -> dict[str, Any]:
        """Every member polls it, so they share one call."""
        if self._head is None or (self._head.done() and time.monotonic() - self._head_asked > _HEAD_AGE_S):
            self._head, self._head_asked = asyncio.create_task(self._ask_block_number()), time.monotonic()
        if isinstance(reply := await self._head, web.HTTPException):
            raise too_many(reply.text or "") if reply.status == 429 else web.HTTPBadGateway(text=reply.text)
        return reply

    async def _ask_block_number(self) -> dict[str, Any] | web.HTTPException:
        """A failure is returned for each caller to copy, since a response can be sent only once."""
        try:
            reply = _object(await self._post(_rebuilt({"method": "eth_blockNumber", "id": 1})))
        except web.HTTPException as failure:
            return failure
        return reply or web.HTTPBadGateway(text="The chain's answer is not JSON-RPC.")

    async def _post(self, calls: Any) -> bytes:
        data, headers = json.dumps(calls, allow_nan=False), {"Content-Type": "application/json"}
        body = bytearray()
        try:
            async with self._session.post(self._url, data=data, headers=headers, allow_redirects=False) as response:
                async for chunk in response.content.iter_any():
                    body += chunk
                    if len(body) > MAX_ANSWER_BYTES:
                        raise _Declined(-32005, "the response size exceeds the limit: ask for a smaller block range")
        except (aiohttp.ClientError, OSError) as error:  # Its text would hold the URL.
            raise web.HTTPBadGateway(text=f"The chain does not answer the gateway ({type(error).__name__}).") from None
        answer = bytes(body)
        if response.status == 429:
            raise too_many("The chain's provider asks for a pause.")
        # Some providers refuse a wide range of logs with a JSON-RPC error under one of these codes.
        if response.status != 200 and not (response.status in (400, 413) and "error" in _object(answer)):
            raise web.HTTPBadGateway(text=f"The chain answered the gateway with HTTP {response.status}.")
        for secret in self._secrets:
            answer = answer.replace(secret, b"...")
        return answer


def _rebuilt(call: Any) -> dict[str, Any]:
    """A call made anew from the parts that were checked, so that no parser can read another method in it."""
    if not isinstance(call, dict) or not isinstance(params := call.get("params", []), list):
        raise _Declined(-32600, "a call is an object with a method and a list of params")
    if not isinstance(method := call.get("method"), str) or method not in METHODS:
        raise _Declined(-32601, "the gateway does not serve that method")
    if method in _RUNS_CODE and params and isinstance(params[0], dict):
        # With no `gas` and no overrides, the node bounds the work by its own limit.
        params = [
            {key: params[0][key] for key in ("from", "to", "data", "input", "value") if key in params[0]},
            *params[1:2],
        ]
    return {"jsonrpc": "2.0", "id": _id(call), "method": method, "params": params}


def _id(call: Any) -> int | str | None:
    return call["id"] if isinstance(call, dict) and isinstance(call.get("id"), int | str) else None


def _object(data: bytes) -> dict[str, Any]:
    try:
        return found if isinstance(found := json.loads(data), dict) else {}
    except (ValueError, RecursionError):
        return {}
