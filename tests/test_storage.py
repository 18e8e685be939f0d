import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import repeat

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedledger.common.child import tethered
from fedledger.common.cid import CHUNK_BYTES, LEAF, NODE, cid_of, from_bytes, to_bytes
from fedledger.common.errors import BadInput, FedledgerError
from fedledger.network.programs import kubo
from fedledger.storage.blobs import Blobs, Corrupt, Missing, StorageDown, TooLarge
from fedledger.storage.local import local_kubo
from fedledger.storage.recent import RecentBlobs
from support.kubo import noise, running

PLENTY = 2**30


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with running(tmp_path_factory.mktemp("storage")) as node:
        yield node


@contextmanager
def faulty(head, pieces=(), pause_s=0.0):
    """A server that answers every call with `head` and then `pieces`."""
    done = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            with suppress(OSError):
                self.wfile.write(head)
                for piece in pieces:
                    self.wfile.write(piece)
                    if done.wait(pause_s):
                        return

        do_GET = do_POST

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            with closing(Blobs(f"http://127.0.0.1:{server.server_port}")) as blobs:
                yield blobs
        finally:
            done.set()
            server.shutdown()


@pytest.mark.parametrize("size", [0, 1, 400_000, CHUNK_BYTES, CHUNK_BYTES + 1, 3 * CHUNK_BYTES])
def test_a_file_is_pinned_and_comes_back_within_its_exact_size(node, size):
    cid = node.blobs.add(noise(size))
    assert node.blobs.get(cid, size) == noise(size)
    assert node.ipfs("pin", "ls", cid) == f"{cid} recursive"
    if size:
        with pytest.raises(TooLarge):
            node.blobs.get(cid, size - 1)


def test_a_file_with_two_levels_of_nodes_comes_back(node):
    data = bytes(174 * CHUNK_BYTES) + b"end"
    assert node.blobs.get(node.blobs.add(data), len(data), timeout_s=60) == data


@given(st.lists(st.binary() | st.sampled_from([b"\r\n", b"--", b"\r\n\r\n"])).map(b"".join))
def test_any_bytes_round_trip(node, data):
    assert node.blobs.get(node.blobs.add(data), PLENTY) == data


def test_a_block_that_the_node_holds_is_read_without_the_api_and_never_as_a_web_page(node, monkeypatch):
    cid = node.blobs.add(b"<html><script></script></html>")
    monkeypatch.setattr(node.blobs._rpc, "call", None)
    assert node.blobs.get(cid, PLENTY).startswith(b"<html>")
    with closing(HTTPConnection(node.url.removeprefix("http://"))) as browser:
        browser.request("GET", f"/ipfs/{cid}", headers={"Accept": "text/html", "Origin": "http://page.invalid"})
        answer = browser.getresponse()
        assert (answer.status, answer.getheader("Access-Control-Allow-Origin")) == (406, None)


def test_recent_files_are_downloaded_once_across_restarts_and_again_if_they_are_damaged(node, tmp_path, monkeypatch):
    cids, fetched, get = [node.blobs.add(noise(size)) for size in range(10, 15)], [], Blobs.get
    monkeypatch.setattr(Blobs, "get", lambda self, cid, *rest: fetched.append(cid) or get(self, cid, *rest))

    def read(index, max_bytes=PLENTY):
        with closing(RecentBlobs(node.url, None, tmp_path)) as blobs:
            assert blobs.get(cids[index], max_bytes) == noise(10 + index)

    for index in 0, 1, 0, 2, 0, 3, 0, 4, 0:
        read(index)
    assert fetched == cids and {path.name for path in tmp_path.iterdir()} == {cids[0], *cids[3:]}
    (tmp_path / cids[0]).write_bytes(b"damaged")
    read(0)
    with pytest.raises(TooLarge):
        read(0, 9)


def test_threads_share_a_client(node):
    files = [noise(size) for size in range(50_000, 50_040)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda data: node.blobs.get(node.blobs.add(data), PLENTY), files)) == files


def test_pin_keeps_a_file_that_was_only_cached(node):
    cid = node.ipfs("block", "put", data=b"cached")
    node.blobs.pin(node.blobs.add(b"pinned"), cid)
    assert node.ipfs("pin", "ls", cid) == f"{cid} recursive"


@given(st.sampled_from([b"", LEAF, NODE, b"\x01\x55\x00\x20"]), st.binary(min_size=36, max_size=36))
def test_any_36_bytes_that_name_nothing_are_missing(node, start, rest):
    cid = from_bytes((start + rest)[:36])
    with pytest.raises(Missing):
        node.blobs.get(cid, PLENTY)
    with pytest.raises(Missing):
        node.blobs.pin(cid)


def test_what_is_not_a_file_of_our_kind_is_missing(node):
    add = ("add", "-Q", "--cid-version=1")
    for cid in [
        node.ipfs(*add, "--wrap-with-directory", "--stdin-name=file", data=b"in a directory"),
        node.ipfs(*add, "--chunker=size-1000", data=noise(2500)),
        node.ipfs(*add, "--chunker=size-1", data=bytes(20_000)),
        node.ipfs(*add, "--raw-leaves=false", data=b"wrapped"),
        node.ipfs("block", "put", "--allow-big-block", data=noise(CHUNK_BYTES + 5)),
        from_bytes(NODE + to_bytes(node.blobs.add(b"\xff not a node"))[4:]),
        "/ipns/name",
    ]:
        with pytest.raises(Missing, match="plain file"):
            node.blobs.get(cid, 4 * CHUNK_BYTES)


@pytest.mark.parametrize("size", [1000, CHUNK_BYTES + 1000])
def test_a_damaged_block_is_corrupt_and_a_lost_one_is_missing(node, size):
    data = noise(size)
    cid = node.blobs.add(data)
    block = node.path_of(data[-1000:])
    for damaged in (data[-1000:-1], bytes(1000)):
        block.write_bytes(damaged)
        with pytest.raises(Corrupt):
            node.blobs.get(cid, PLENTY)
        assert block.read_bytes() == damaged
    block.unlink()
    with pytest.raises(Missing):
        node.blobs.get(cid, PLENTY)


def test_a_disk_that_fails_is_not_a_missing_file(node):
    cid = node.blobs.add(b"on a bad disk")
    block = node.path_of(b"on a bad disk")
    block.unlink()
    block.mkdir()
    with pytest.raises(StorageDown):
        node.blobs.get(cid, PLENTY)


def test_a_search_that_runs_out_of_time_is_missing(tmp_path):
    """Only a node that is not offline searches. This one has no listener, peer or router to ask."""
    with running(tmp_path) as node:
        pass
    environment = {"IPFS_PATH": str(node.repository), "IPFS_TELEMETRY": "off"}
    with tethered("Kubo", [kubo(), "daemon"], tmp_path / "log", environment) as daemon:
        daemon.wait_for(lambda: "Daemon is ready" in daemon.log.read_text() or None)
        blobs = Blobs((node.repository / "api").read_text())
        with pytest.raises(Missing):
            blobs.get(cid_of(b"nowhere"), PLENTY, timeout_s=0.1)
        with pytest.raises(Missing):
            blobs.pin(cid_of(b"nowhere"), timeout_s=0.1)


@pytest.mark.parametrize(
    ("head", "pieces", "pause_s", "error"),
    [
        (b"HTTP/1.1 200 OK\r\nContent-Length: 999999999999\r\n\r\n", repeat(bytes(2**16)), 0, TooLarge),
        (b"HTTP/1.1 500 Error\r\n\r\n", repeat(bytes(2**16)), 0, StorageDown),
        (b"HTTP/1.1 302 Found\r\nLocation: /\r\n\r\n", repeat(bytes(2**16)), 0, StorageDown),
        (b"HTTP/1.1 200 OK\r\n\r\n", repeat(b"x"), 0.05, StorageDown),
        (b"HTTP/1.1 200 OK\r\nHeader: ", repeat(b"x"), 0.05, StorageDown),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 999\r\n\r\n", repeat(b"x"), 0.05, StorageDown),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\nfake", (), 0, Corrupt),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\nfi", (), 0, StorageDown),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nfi\r\n", (), 0, StorageDown),
        (b"HTTP/1.1 404 Not Found\r\n\r\n404 page not found", (), 0, StorageDown),
        (b"not HTTP\r\n", (), 0, StorageDown),
        (b"HTTP/1.1 200 OK\r\n\r\nfake", (), 0, Corrupt),
    ],
    ids=[
        "flood",
        "error-flood",
        "redirect",
        "drip",
        "header-drip",
        "sized-drip",
        "sized-lie",
        "cut",
        "cut-chunks",
        "404",
        "not-http",
        "lie",
    ],
)
def test_a_faulty_server_cannot_hold_or_fool_a_reader(head, pieces, pause_s, error):
    with faulty(head, pieces, pause_s) as blobs, pytest.raises(error):
        blobs.get(cid_of(b"file"), 1000, timeout_s=0.1)


def test_a_node_that_stores_something_else_has_failed():
    answer = json.dumps({"Hash": cid_of(b"other")}).encode()
    with faulty(b"HTTP/1.1 200 OK\r\n\r\n" + answer) as blobs, pytest.raises(StorageDown, match="asked to keep"):
        blobs.add(b"file")


@pytest.mark.parametrize("form", ["http://127.0.0.1:{}/", "http://localhost:{}", "/ip4/127.0.0.1/tcp/{}"])
def test_each_form_of_address_works_and_ignores_proxies(node, monkeypatch, form):
    with faulty(b"HTTP/1.1 502 Proxy\r\n\r\n") as proxy:
        for name in ("http_proxy", "all_proxy"):
            monkeypatch.setenv(name, proxy._rpc._address)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert Blobs(form.format(node.url.rsplit(":")[-1])).add(b"direct") == cid_of(b"direct")


@pytest.mark.parametrize(
    "address",
    ["", "/", "localhost:5001", "http://localhost", "http://localhost:x", "http://localhost:1/x", "/ip4/x", "/tcp/1"],
)
def test_a_bad_address_is_bad_input(address):
    with pytest.raises(BadInput, match=r"http://127\.0\.0\.1:5001"):
        Blobs(address)


def test_the_node_listens_on_one_loopback_port_and_calls_nobody(node):
    sockets = node.process.net_connections("inet")
    assert {f"http://{socket.laddr.ip}:{socket.laddr.port}" for socket in sockets} == {node.url}
    assert json.loads(node.ipfs("diag", "sys"))["net"]["online"] is False


def test_a_killed_node_is_down_and_restarts_with_its_files_beside_another(node, tmp_path):
    with running(tmp_path) as first:
        cid = first.blobs.add(b"kept")
        first.process.kill()
        for call in (lambda: first.blobs.get(cid, 4), lambda: first.blobs.add(b""), lambda: first.blobs.pin(cid)):
            with pytest.raises(StorageDown, match=first.url):
                call()
    assert (first.repository / "api").exists()
    with running(tmp_path) as second:
        assert second.blobs.get(cid, 4) == b"kept"
        assert second.ipfs("pin", "ls", cid) == f"{cid} recursive"
        with pytest.raises(Missing):
            node.blobs.get(cid, 4)
        process = second.process
    assert not process.is_running()


def test_an_interrupted_init_does_not_block_the_next_start(tmp_path):
    broken = tmp_path / "broken"
    broken.write_text('#!/bin/sh\necho half > "$IPFS_PATH/config"; echo disk full; exit 1')
    broken.chmod(0o700)
    with pytest.raises(FedledgerError, match="disk full"), local_kubo(broken, tmp_path / "ipfs", tmp_path / "log"):
        pass
    with running(tmp_path) as node:
        assert node.blobs.add(b"file") == cid_of(b"file")
