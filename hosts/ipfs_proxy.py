"""IPFS as members see it: read a block, add a file. No option of a caller's reaches Kubo."""

import asyncio
import json
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError

from ..common.cid import cid_of
from ..storage.blobs import NOT_FOUND, Blobs, Missing
from ..storage.rpc import Refused, StorageDown
from .allowance import too_many

T = TypeVar("T")
log = logging.getLogger(__name__)

MAX_SEARCH_S = 30
MAX_UPLOADING = 2  # Files of one member at once, each of which is held in memory.
_MIN_SEARCH_S = 0.1
_FORM_BYTES = 4096  # What a form adds to its file.


class IpfsProxy:
    def __init__(self, address: str, max_file_bytes: int, max_uploads: int) -> None:
        self._address, self._blobs = address, Blobs(address)
        self._max_file_bytes, self._max_uploads = max_file_bytes, max_uploads
        self._added: defaultdict[str, set[str]] = defaultdict(set)
        self._uploading: Counter[str] = Counter()

    def close(self) -> None:
        self._blobs.close()

    async def block(self, request: web.BaseRequest) -> bytes:
        asked = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)s", request.query.get("timeout", ""))
        timeout_s = min(max(float(asked[1]), _MIN_SEARCH_S), MAX_SEARCH_S) if asked else MAX_SEARCH_S
        try:
            return await self._call(self._blobs.block, request.query.get("arg", ""), timeout_s)
        except Missing:
            raise web.HTTPInternalServerError(text=f"{NOT_FOUND} the block") from None  # As Kubo says it.

    async def add(self, request: web.BaseRequest, member: str) -> bytes:
        if self._uploading[member] >= MAX_UPLOADING:
            raise too_many(f"A member may upload {MAX_UPLOADING} files at once.")
        self._uploading[member] += 1
        try:
            data = await self._file(request)
            cid, added = await asyncio.to_thread(cid_of, data), self._added[member]
            if cid not in added and len(added) >= self._max_uploads:
                raise web.HTTPForbidden(text=f"{member} has used all {self._max_uploads:,} of its uploads.")
            added.add(cid)  # Even if Kubo fails, since it may have kept the file. Sending it again is free.
            return json.dumps({"Hash": await self._call(self._blobs.add, data)}).encode()
        finally:
            self._uploading[member] -= 1

    async def _file(self, request: web.BaseRequest) -> bytes:
        self._check_size((request.content_length or 0) - _FORM_BYTES)
        try:
            form = await request.multipart()
            if isinstance(part := await form.next(), BodyPartReader):
                chunks = []
                while not part.at_eof():
                    chunks.append(await part.read_chunk(2**18))
                self._check_size(sum(map(len, chunks)))
                if await form.next() is None:
                    return b"".join(chunks)
        except (ValueError, KeyError, AssertionError, RuntimeError, HttpProcessingError):
            pass  # aiohttp has all these for a malformed form.
        raise web.HTTPBadRequest(text="An upload is a multipart form with one file.")

    def _check_size(self, size: int) -> None:
        if size > (limit := self._max_file_bytes):
            raise web.HTTPRequestEntityTooLarge(limit, size, text=f"A file may have up to {limit:,} bytes.")

    async def _call(self, function: Callable[..., T], *arguments: Any) -> T:
        try:
            return await asyncio.to_thread(function, *arguments)
        except Refused as error:
            raise web.HTTPBadGateway(text=str(error).replace(f"at {self._address}", "behind the gateway")) from None
        except StorageDown as error:
            log.debug("%s", error)
            raise web.HTTPBadGateway(text="The IPFS node does not answer the gateway.") from None
