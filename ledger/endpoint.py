"""The JSON-RPC endpoint of the local chain. Transactions go through its journal, and cheat methods are refused."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from eth_utils.address import is_hex_address
from pydantic_core import from_json

from ..common.errors import FedledgerError
from .local import LocalChain
from .rpc import LOCAL_CLIENT, Refused

MAX_BYTES = 2**20
READS = {
    *("eth_blockNumber", "eth_chainId", "net_version", "web3_clientVersion"),
    *("eth_call", "eth_getBalance", "eth_getCode", "eth_getStorageAt", "eth_getTransactionCount"),
    *("eth_estimateGas", "eth_feeHistory", "eth_gasPrice", "eth_maxPriorityFeePerGas"),
    *("eth_getBlockByHash", "eth_getBlockByNumber", "eth_getLogs"),
    *("eth_getTransactionByHash", "eth_getTransactionReceipt"),
}
METHODS = READS | {"eth_sendRawTransaction", "eth_sendRawTransactionSync"}
"""The ordinary methods, which any member may call. `fedledger_grant` is not among them."""


def _answer(chain: LocalChain, request: Any) -> dict[str, Any]:
    reply = {"jsonrpc": "2.0", "id": request.get("id") if isinstance(request, dict) else None}
    try:
        match request:
            case {"method": "eth_sendRawTransaction", "params": [str(raw)]}:
                return reply | {"result": chain.send(raw)}
            case {"method": "eth_sendRawTransactionSync", "params": [str(raw)]}:
                if receipt := chain.anvil.call("eth_getTransactionReceipt", chain.send(raw)):
                    return reply | {"result": receipt}
                raise Refused("the transaction was not mined")
            case {"method": "fedledger_grant", "params": [str(address)]} if is_hex_address(address):
                return reply | {"result": chain.grant(address)}
            case {"method": "web3_clientVersion"}:
                return reply | {"result": LOCAL_CLIENT}
            case {"method": str(method)} if method in READS and isinstance(params := request.get("params", []), list):
                return reply | {"result": chain.read(method, *params)}
            case _:
                raise Refused("this chain does not serve that method")
    except Refused as error:
        return reply | {"error": {"code": -32000, "message": str(error), "data": error.data}}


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
                reply = [_answer(chain, each) for each in asked] if isinstance(asked, list) else _answer(chain, asked)
            except (FedledgerError, OSError) as error:
                self.close_connection = True  # The next request may find a chain that was started again.
                return self._reply(503, "text/plain; charset=utf-8", str(error).encode())
            self._reply(200, "application/json", json.dumps(reply).encode())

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

        def handle_error(self, request: Any, client_address: Any) -> None:
            pass  # A client was killed while it waited.

    try:
        server = Server((host, port), Handler)
    except OSError as error:
        raise FedledgerError(f"the chain cannot listen on {host}:{port}: {error.strerror}") from None
    with server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://{host}:{server.server_port}"
        finally:
            server.shutdown()
