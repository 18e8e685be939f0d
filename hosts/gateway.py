"""The one door to the owner's host: who may come in, and where each request goes."""

import asyncio
import logging
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from aiohttp import web
from aiohttp.http import HttpProcessingError

from ..common.errors import FedledgerError
from .allowance import Allowance
from .chain_proxy import ChainProxy
from .ipfs_proxy import IpfsProxy
from .listener import Listener

MAX_RPC_BYTES = 2**20
MAX_DESK_BYTES = 2**16
MAX_BRACKETS = 2000  # Bounds the depth of JSON, and the objects that parsing it makes.
REQUEST_S = 150  # To send a body, be served and read the answer.
IDLE_S = 60
_BYTES_A_TOKEN = 2**16
_DESK_TOKENS = 4
_THREADS = 2048  # Made as needed. Members' allowances are the real bound, so that none waits behind another.
_CALLERS_FAULT = (OSError, HttpProcessingError, web.RequestPayloadError)

log = logging.getLogger(__name__)
log.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], _CALLERS_FAULT)))


@dataclass(frozen=True)
class Caller:
    name: str
    role: str


@contextmanager
def gateway(
    *,
    host: str,
    port: int,
    certificate: Path,
    key: Path,
    rpc: str,
    ipfs: str,
    max_file_bytes: int,
    max_uploads: int,
    who: Callable[[str], Caller | None],
    desk: Callable[[Caller, str, bytes], bytes],
) -> Iterator[int]:
    """Serve from a thread for the length of the block, and yield the port.

    `who` names the holder of a token, and must be quick. `desk` may block, and is called from many threads at once.
    """
    started: Future[Callable[[], object]] = Future()

    async def serve(listener: Listener, files: IpfsProxy) -> None:
        loop, chain = asyncio.get_running_loop(), ChainProxy(rpc)
        loop.set_default_executor(ThreadPoolExecutor(_THREADS, "gateway"))
        door = _Door(listener, chain, files, who, desk)
        server = web.Server(door.handle, logger=log, access_log=None, auto_decompress=False, lingering_time=5)
        serving = asyncio.create_task(listener.serve(server))
        started.set_result(lambda: loop.call_soon_threadsafe(serving.cancel))
        with suppress(asyncio.CancelledError):
            await serving
        await server.shutdown(0.1)
        await chain.close()

    def run(listener: Listener, files: IpfsProxy) -> None:
        try:
            asyncio.run(serve(listener, files))
        except Exception as error:
            if started.done():
                raise
            started.set_exception(error)

    with closing(IpfsProxy(ipfs, max_file_bytes, max_uploads)) as files:
        listener = Listener(host, port, certificate, key)
        with listener.socket:
            thread = threading.Thread(target=run, args=(listener, files), name="gateway", daemon=True)
            thread.start()
            stop = started.result()
            try:
                yield listener.socket.getsockname()[1]
            finally:
                stop()
                thread.join(5)  # A search for a missing block may outlast this.


@dataclass
class _Door:
    listener: Listener
    chain: ChainProxy
    files: IpfsProxy
    who: Callable[[str], Caller | None]
    desk: Callable[[Caller, str, bytes], bytes]
    allowances: defaultdict[str, Allowance] = field(default_factory=lambda: defaultdict(Allowance))

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        caller = self._identify(request)
        allowance = self.allowances[caller.name]
        self.listener.grant(request.transport, caller.name, REQUEST_S)
        try:
            with allowance.request():
                response = await self._route(request, caller, allowance)
                allowance.spend(((request.content_length or 0) + (response.content_length or 0)) // _BYTES_A_TOKEN)
                with suppress(ConnectionError):  # An answer is in flight until it is sent, since it takes memory.
                    await response.prepare(request)
                    await response.write_eof()
                return response
        finally:
            self.listener.grant(request.transport, caller.name, IDLE_S)

    def _identify(self, request: web.BaseRequest) -> Caller:
        token = re.fullmatch(r"Bearer ([!-~]+)", request.headers.get("Authorization", ""))
        if token and (caller := self.who(token[1])):
            return caller
        cause = "The gateway does not know this token. Ask the owner for an invite."
        refusal = web.HTTPUnauthorized(text=cause, headers={"WWW-Authenticate": "Bearer"})
        refusal.force_close()
        raise refusal

    async def _route(self, request: web.BaseRequest, caller: Caller, allowance: Allowance) -> web.Response:
        if request.method != "POST":
            raise web.HTTPMethodNotAllowed(request.method, ["POST"])
        if request.body_exists and request.content_length is None:
            raise web.HTTPLengthRequired(text="A request must state its length.")
        if action := re.fullmatch(r"/desk/([\w-]{1,64})", request.path, re.ASCII):
            allowance.spend(_DESK_TOKENS)
            return _json(await self._ask_desk(caller, action[1], await _body(request, MAX_DESK_BYTES)))
        if caller.role == "invitee":
            raise web.HTTPForbidden(text=f"{caller.name} is invited, and has not joined yet.")
        match request.path:
            case "/rpc":
                return _json(await self.chain.answer(await _body(request, MAX_RPC_BYTES), allowance))
            case "/api/v0/block/get":
                return web.Response(body=await self.files.block(request))
            case "/api/v0/add" if caller.role == "peer":
                return _json(await self.files.add(request, caller.name))
            case "/api/v0/add":
                raise web.HTTPForbidden(text=f"Only peers may add files, and {caller.name} is not one.")
        raise web.HTTPNotFound(text="The gateway does not serve that path.")

    async def _ask_desk(self, caller: Caller, action: str, body: bytes) -> bytes:
        try:
            return await asyncio.to_thread(self.desk, caller, action, body)
        except FedledgerError as error:
            raise web.HTTPBadRequest(text=str(error)) from None
        except OSError as error:  # Such as a full disk, which the log's filter would take for a lost caller.
            log.error("%s could not be served at the desk: %s", caller.name, error)
            raise web.HTTPInternalServerError(text=f"The owner's node failed: {error.strerror}.") from None


async def _body(request: web.BaseRequest, max_bytes: int) -> bytes:
    if (size := request.content_length or 0) > max_bytes:
        raise web.HTTPRequestEntityTooLarge(max_bytes, size, text=f"This request may have up to {max_bytes:,} bytes.")
    body = await request.content.read()
    if body.count(b"[") + body.count(b"{") > MAX_BRACKETS:
        raise web.HTTPBadRequest(text=f"A request may hold up to {MAX_BRACKETS:,} lists and objects.")
    return body


def _json(body: bytes) -> web.Response:
    return web.Response(body=body, content_type="application/json")
