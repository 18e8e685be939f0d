"""The JSON-RPC endpoint of the local chain. Transactions go through its journal, and cheat methods are refused."""

import re
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import TCPServer
from typing import Any

from pydantic_core import from_json, to_json

from ..common.errors import FedledgerError
from .local import LocalChain
from .rpc import LOCAL_CLIENT, Refused

MAX_BYTES = 2**20
MAX_BATCH_BYTES = 2**24
"""Once the answers to a batch take this much, its other calls are refused."""
READS = {
    *("eth_blockNumber", "eth_chainId", "net_version", "web3_clientVersion"),
    *("eth_call", "eth_getBalance", "eth_getCode", "eth_getStorageAt", "eth_getTransactionCount"),
    *("eth_estimateGas", "eth_feeHistory", "eth_gasPrice", "eth_maxPriorityFeePerGas"),
    *("eth_getBlockByHash", "eth_getBlockByNumber", "eth_getLogs"),
    *("eth_getTransactionByHash", "eth_getTransactionReceipt", "fedledger_gasUsed"),
}
METHODS = READS | {"eth_sendRawTransaction", "eth_sendRawTransactionSync"}
"""The ordinary methods, which any member may call. `fedledger_grant` is not among them."""
_ADDRESS = "0x[0-9a-fA-F]{40}"


def _answers(chain: LocalChain, batch: list[Any]) -> Iterator[bytes]:
    size = 0
    for request in batch:
        yield (answer := _answer(chain, request, full=size > MAX_BATCH_BYTES))
        size += len(answer)


def _answer(chain: LocalChain, request: Any, full: bool = False) -> bytes:
    start = b'{"jsonrpc":"2.0","id":%b,' % to_json(request.get("id") if isinstance(request, dict) else None)
    try:
        if full:
            raise Refused(f"the answers to this batch take over {MAX_BATCH_BYTES:,} bytes: ask for less at once")
        return b'%b"result":%b}' % (start, _result(chain, request))
    except Refused as error:
        return b'%b"error":%b}' % (start, to_json({"code": -32000, "message": str(error), "data": error.data}))


def _result(chain: LocalChain, request: Any) -> bytes:
    match request:
        case {"method": "eth_sendRawTransaction", "params": [str(raw)]}:
            return to_json(chain.send(raw)["transactionHash"])
        case {"method": "eth_sendRawTransactionSync", "params": [str(raw)]}:
            return to_json(chain.send(raw))
        case {"method": "fedledger_grant", "params": [str(address)]} if re.fullmatch(_ADDRESS, address):
            return to_json(chain.grant(address))
        case {"method": "web3_clientVersion"}:
            return to_json(LOCAL_CLIENT)
        case {"method": str(method)} if method in READS and isinstance(params := request.get("params", []), list):
            return chain.read(method, params)
        case _:
            raise Refused("this chain does not serve that method")


@contextmanager
def serve(chain: LocalChain, host: str = "127.0.0.1", port: int = 0) -> Iterator[str]:
    """Serve, by default on a free loopback port, and yield the URL."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True
        wbufsize = -1

        def do_POST(self) -> None:
            try:
                if not 0 <= (length := int(self.headers.get("Content-Length", ""))) <= MAX_BYTES:
                    return self.send_error(413)
                asked = from_json(self.rfile.read(length))  # It bounds nesting, which json does not.
            except ValueError:
                return self.send_error(400)
            try:
                reply = (
                    b"[%b]" % b",".join(_answers(chain, asked)) if isinstance(asked, list) else _answer(chain, asked)
                )
            except (FedledgerError, OSError) as error:
                self.close_connection = True  # The next request may find a chain that was started again.
                return self._reply(503, "text/plain; charset=utf-8", str(error).encode())
            self._reply(200, "application/json", reply)

        def do_GET(self) -> None:
            """`/logs/ADDRESS/BLOCK` is a contract's logs from that block on, with a line for each block."""
            if not (match := re.fullmatch(rf"/logs/({_ADDRESS})/(\d{{1,18}})", self.path)):
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Connection", "close")
            self.end_headers()
            self.wfile.flush()
            with suppress(FedledgerError):
                for logs in chain.follow(match[1], int(match[2])):
                    self.connection.sendall(logs + b"\n")

        def _reply(self, status: int, kind: str, body: bytes) -> None:
            self.send_response(status)
            self.send_header("Content-Type", kind)
            if self.close_connection:
                self.send_header("Connection", "close")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: Any) -> None:
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

        def server_bind(self) -> None:
            TCPServer.server_bind(self)  # Without the look-up of this host's name, which can take seconds.

        def handle_error(self, request: Any, client_address: Any) -> None:
            pass  # A client was killed while it waited.

    try:
        server = Server((host, port), Handler)
    except OSError as error:
        raise FedledgerError(f"the chain cannot listen on {host}:{port}: {error.strerror}") from None
    stopped = threading.Event()

    def accept() -> None:
        while not stopped.is_set():
            server.handle_request()

    with server:
        (thread := threading.Thread(target=accept, daemon=True)).start()
        try:
            yield f"http://{host}:{server.server_address[1]}"
        finally:
            stopped.set()
            with suppress(OSError), socket.create_connection(server.socket.getsockname(), 1):  # It wakes the thread.
                thread.join()
