"""Chains that are not the local one, and a proxy that behaves like a hosted endpoint. All are on loopback."""

import json
import re
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import requests

from fedledger.common.child import tethered
from fedledger.ledger.rpc import Rpc
from fedledger.network import programs


@contextmanager
def anvil(folder, *options):
    log = folder / "outside-anvil.log"
    command = [programs.anvil(), "--host", "127.0.0.1", "--port", "0", "--accounts", "0", *options]
    with tethered("Anvil", command, log) as child:
        port = child.wait_for(lambda: re.search(rb"Listening on 127\.0\.0\.1:(\d+)\s", log.read_bytes()))[1]
        yield Rpc(f"http://127.0.0.1:{int(port)}")


@contextmanager
def ganache(folder):
    log, program = folder / "ganache.log", programs.from_npm("ganache", "7.9.2", "dist/node/cli.js")
    with socket.create_server(("127.0.0.1", 0)) as free:  # Ganache takes no port 0.
        port = free.getsockname()[1]
    options = ("--server.host", "127.0.0.1", "--server.port", str(port), "--wallet.totalAccounts", "0")
    with tethered("Ganache", [programs.node(), program, *options], log, {"TMPDIR": str(folder)}) as child:
        child.wait_for(lambda: re.search(rb"RPC Listening on", log.read_bytes()))
        yield Rpc(f"http://127.0.0.1:{port}")


@contextmanager
def proxy(upstream, intercept):
    """`intercept(request, forward)` gives the JSON of an answer, or a pair of an HTTP status and that."""

    def forward(request):
        with requests.Session() as session:
            session.trust_env = False
            return session.post(upstream.url, json=request, timeout=60).json()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            answer = intercept(json.loads(self.rfile.read(int(self.headers["Content-Length"]))), forward)
            status, body = answer if isinstance(answer, tuple) else (200, answer)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield Rpc(f"http://127.0.0.1:{server.server_port}")
        finally:
            server.shutdown()


def refusal(message):
    return {"jsonrpc": "2.0", "id": None, "error": {"code": -32005, "message": message}}
