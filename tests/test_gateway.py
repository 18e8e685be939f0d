import json
import socket
import ssl
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import requests
from aiohttp import web
from eth_account import Account
from hypothesis import given
from hypothesis import strategies as st

from fedledger.common.access import Access
from fedledger.common.cid import CHUNK_BYTES, cid_of
from fedledger.common.errors import BadInput, FedledgerError
from fedledger.hosts import allowance, chain_proxy, listener
from fedledger.hosts.gateway import Caller, gateway
from fedledger.hosts.tls import make_certificate
from fedledger.ledger.rpc import Rpc
from fedledger.storage.blobs import Blobs, Corrupt, Missing, StorageDown
from fedledger.storage.local import new_swarm_key
from support.chains import anvil
from support.kubo import noise, running, swarm_of

MAX_FILE = 2 * CHUNK_BYTES + 100
ROLES = {"ann": "peer", "bob": "peer", "aud": "auditor", "agg": "aggregator", "new": "invitee"}
SECRET = "0123456789abcdef-api-key"


def echo(caller, action, body):
    if action == "refuse":
        raise BadInput("That invite was used.")
    return json.dumps([caller.name, caller.role, action, len(body)]).encode()


def call(method, *params):
    return {"jsonrpc": "2.0", "id": 7, "method": method, "params": params}


def write_certificate(folder, hosts=("localhost", "127.0.0.1")):
    paths = folder / "certificate.pem", folder / "key.pem"
    for path, text in zip(paths, make_certificate(hosts), strict=True):
        path.write_text(text)
    return paths


class Door:
    """A gateway as its callers see it. A member's token is its name."""

    def __init__(self, port, certificate, stack):
        self.port, self.certificate, self.stack, self.url = port, certificate, stack, f"https://127.0.0.1:{port}"

    def access(self, name):
        return Access(self.certificate, name)

    def blobs(self, name, host="127.0.0.1"):
        return self.stack.enter_context(closing(Blobs(f"https://{host}:{self.port}", self.access(name))))

    def post(self, name, path, **options):
        with requests.Session() as session:
            self.access(name).configure(session)
            return session.post(self.url + path, timeout=60, **options)

    def connect(self, sent=b"", newest=ssl.TLSVersion.TLSv1_3, name="localhost"):
        context = ssl.create_default_context(cafile=self.certificate)
        context.verify_flags |= ssl.VERIFY_X509_STRICT  # The default from Python 3.13.
        context.maximum_version = newest
        raw = socket.create_connection(("127.0.0.1", self.port), 60)
        connection = self.stack.enter_context(context.wrap_socket(raw, server_hostname=name))
        connection.sendall(sent)
        return connection


def head(name, path="/rpc", length=100):
    return (
        f"POST {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {name}\r\nContent-Length: {length}\r\n\r\n".encode()
    )


def is_closed(connection):
    try:
        while connection.recv(2**16):
            pass
    except OSError as error:
        return not isinstance(error, TimeoutError)
    return True


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    """A bare Anvil, with all its cheat methods."""
    with anvil(tmp_path_factory.mktemp("anvil")) as rpc:
        yield rpc.url


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with running(tmp_path_factory.mktemp("ipfs"), swarm_of(new_swarm_key())) as node:
        yield node


@pytest.fixture
def start(chain, node, tmp_path, caplog):
    certificate, key = write_certificate(tmp_path)
    usual = {"host": "127.0.0.1", "port": 0, "certificate": certificate, "key": key, "rpc": chain, "ipfs": node.url}
    usual |= {"max_file_bytes": MAX_FILE, "max_uploads": 100, "desk": echo}
    usual["who"] = lambda token: Caller(token, ROLES[token]) if token in ROLES else None
    with ExitStack() as stack:
        yield lambda **changes: Door(stack.enter_context(gateway(**usual | changes)), certificate, stack)
    assert [record.getMessage() for record in caplog.get_records("call") + caplog.records if record.exc_info] == []


@pytest.fixture
def door(start):
    return start()


@contextmanager
def provider(status, answer):
    """A chain behind an API key, which gives one answer and records what it is asked."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            asked.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.wfile.write(f"HTTP/1.0 {status} X\r\n\r\n{json.dumps(answer)}".encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v2/{SECRET}", asked
        finally:
            server.shutdown()


@pytest.mark.parametrize("hosts", [[], [""], ["a b"], ["host:8443"], ["*.example.org"], ["-a.org"], ["1.2.3.999"]])
def test_a_bad_host_gets_no_certificate(hosts):
    with pytest.raises(BadInput, match="host name"):
        make_certificate(hosts)


def test_only_tls_1_3_with_the_pinned_certificate_and_its_names_connects(door, tmp_path_factory):
    assert door.connect().version() == door.connect(name="127.0.0.1").version() == "TLSv1.3"
    with pytest.raises((ssl.SSLError, ConnectionError)):
        door.connect(newest=ssl.TLSVersion.TLSv1_2)
    with pytest.raises(ssl.SSLCertVerificationError):
        door.connect(name="other.example")
    cid = door.blobs("ann").add(b"pinned")
    door.certificate, _ = write_certificate(tmp_path_factory.mktemp("other"))
    for host in ("localhost", "127.0.0.1"):
        with pytest.raises(StorageDown, match="CERTIFICATE_VERIFY_FAILED"):
            door.blobs("ann", host).get(cid, 10)
    with pytest.raises(BadInput, match="https"):
        Blobs(f"http://127.0.0.1:{door.port}", door.access("ann"))


def test_a_taken_port_is_named(start, door):
    with pytest.raises(FedledgerError, match=rf"port {door.port}.*in use"):
        start(port=door.port)


def test_a_stranger_is_refused_before_its_body_and_an_invitee_has_only_the_desk(door):
    for path in ("/rpc", "/api/v0/add", "/api/v0/block/get", "/desk/join", "/"):
        assert door.connect(head("eve", path, 10**9)).recv(12) == b"HTTP/1.1 401"
        assert door.post("new", path).status_code == (200 if "desk" in path else 403)
    assert door.connect(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n").recv(12) == b"HTTP/1.1 401"
    for name, cause in [("eve", "does not know this token"), ("new", "not joined"), ("aud", "Only peers")]:
        with pytest.raises(StorageDown, match=cause):
            door.blobs(name).add(noise(MAX_FILE))


def test_the_desk_gets_the_caller_and_its_errors_reach_them(door):
    assert door.post("new", "/desk/join", data=bytes(2**16)).json() == ["new", "invitee", "join", 2**16]
    refusal = door.post("ann", "/desk/refuse")
    assert (refusal.status_code, refusal.text) == (400, "That invite was used.")


def test_bodies_are_bounded(door):
    assert door.post("ann", "/desk/join", data=bytes(2**16 + 1)).status_code == 413
    assert door.post("ann", "/rpc", data=bytes(2**20 + 1)).status_code == 413
    assert door.post("new", "/desk/join", data=b"[" * 2**16).status_code == 400
    assert door.post("ann", "/rpc", data=iter([b"{}"])).status_code == 411
    assert door.connect(head("ann", "/api/v0/add", 10**10)).recv(12) == b"HTTP/1.1 413"
    with pytest.raises(StorageDown, match=f"up to {MAX_FILE:,} bytes"):
        door.blobs("ann").add(bytes(MAX_FILE + 1))


def test_a_member_reads_the_chain_and_sees_its_own_transaction_at_once(door, chain, monkeypatch):
    monkeypatch.setattr(chain_proxy, "_HEAD_AGE_S", 1000)
    rpc, direct, account = Rpc(f"{door.url}/rpc", access=door.access("agg")), Rpc(chain), Account.create()
    direct.call("anvil_setBalance", account.address, hex(10**18))
    before = rpc.number("eth_blockNumber")
    direct.call("evm_mine")
    assert rpc.number("eth_blockNumber") == before
    payment = {"to": account.address, "nonce": 0, "gas": 21000, "gasPrice": 10**10, "chainId": 31337}
    rpc.call("eth_sendRawTransactionSync", account.sign_transaction(payment).raw_transaction.to_0x_hex())
    assert rpc.number("eth_blockNumber") == before + 2
    assert len(door.post("aud", "/rpc", json=[call("eth_chainId")] * 200).json()) == 200
    assert "200" in door.post("aud", "/rpc", json=[call("eth_chainId")] * 201).json()["error"]["message"]


def test_no_cheat_method_reaches_the_chain(door, chain):
    before = Rpc(chain).call("eth_blockNumber")
    for method in ("evm_mine", "anvil_mine", "eth_sendTransaction", "eth_accounts", "ETH_CHAINID", ["eth_call"]):
        for asked in (call(method), [call("eth_chainId"), call(method)], [[call(method)]]):
            assert "error" in door.post("ann", "/rpc", json=asked).json()
    for body in (b"", b"\xff", b"[" * 100_000, b'{"method": "eth_call", "params": [NaN]}'):
        assert door.post("ann", "/rpc", data=body).status_code == 400
    assert Rpc(chain).call("eth_blockNumber") == before


def test_the_chain_is_sent_only_the_keys_that_were_checked(start):
    with provider(200, {"result": "0x1"}) as (url, asked):
        body = '{"id": 7, "method": "evm_mine", "method": "eth_chainId", "Method": "evm_mine", "METHOD": "evm_mine"}'
        assert start(rpc=url).post("ann", "/rpc", data=body).json() == {"result": "0x1"}
    assert asked == [json.dumps(call("eth_chainId")).encode()]


@pytest.mark.parametrize(("status", "seen"), [(200, 200), (400, 200), (401, 502), (302, 502), (429, 429), (0, 502)])
def test_the_chains_url_stays_secret(start, status, seen):
    with provider(status, {"error": {"message": f"no credit on {SECRET}"}}) as (url, _):
        door = start(rpc=url)
        for method in ("eth_chainId", "eth_blockNumber"):
            response = door.post("ann", "/rpc", json=call(method))
            assert response.status_code == seen
            assert SECRET not in response.text and "127.0.0.1" not in response.text


def test_a_dead_upstream_or_gateway_is_down_and_not_a_missing_file(start, door):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        port = unused.getsockname()[1]
        cut_off = start(rpc=f"http://127.0.0.1:{port}/{SECRET}", ipfs=f"http://127.0.0.1:{port}")
        response = cut_off.post("ann", "/rpc", json=call("eth_blockNumber"))
        assert response.status_code == 502 and "chain does not answer" in response.text
        with pytest.raises(StorageDown, match="502: The IPFS node does not answer"):
            cut_off.blobs("ann").get(cid_of(b"file"), 10)
        with pytest.raises(StorageDown, match="gateway at"):
            Blobs(f"https://127.0.0.1:{port}", door.access("ann")).get(cid_of(b"file"), 10)
    with pytest.raises(Missing):
        door.blobs("ann").get(cid_of(b"nowhere"), 10, timeout_s=0.1)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_files_go_in_and_come_out(door, host):
    writer, reader = door.blobs("ann", host), door.blobs("aud", host)

    @given(st.lists(st.binary() | st.sampled_from([b"\r\n", b"--", b"\r\n\r\n"])).map(b"".join))
    def round_trip(data):
        assert reader.get(writer.add(data), MAX_FILE) == data

    round_trip()
    assert reader.get(writer.add(noise(MAX_FILE)), MAX_FILE) == noise(MAX_FILE)


def test_kubo_takes_no_other_command_and_no_option_from_a_member(door, node):
    for command in ("id", "config/show", "shutdown", "pin/rm", "block/rm", "block/put", "cat", "add/..%2Fid"):
        assert door.post("ann", f"/api/v0/{command}").status_code == 404
    path = "/api/v0/add?pin=false&cid-version=0&only-hash=true&to-files=/mine"
    cid = door.post("ann", path, files={"file": b"my options"}).json()["Hash"]
    assert cid == cid_of(b"my options") and node.ipfs("pin", "ls", cid) == f"{cid} recursive"
    assert node.ipfs("files", "ls") == ""
    assert door.post("ann", f"/api/v0/block/get?arg=/ipfs/{cid}").status_code == 500
    for form in ({"files": {"a": b"one", "b": b"two"}}, {"data": b"no form"}, {"json": {}}):
        assert door.post("ann", "/api/v0/add", **form).status_code == 400


def test_a_member_has_a_number_of_uploads_and_repeats_are_free(start):
    door = start(max_uploads=2)
    for data in (b"one", b"two", b"one"):
        door.blobs("ann").add(data)
    with pytest.raises(StorageDown, match="all 2 of its uploads"):
        door.blobs("ann").add(b"three")
    assert door.blobs("bob").add(b"three") == cid_of(b"three")


def test_the_gateways_node_heals_when_it_has_a_swarm(door, node, tmp_path):
    data = noise(CHUNK_BYTES + 77)
    cid, block = door.blobs("ann").add(data), node.path_of(data[:CHUNK_BYTES])
    block.write_bytes(b"damaged")
    with pytest.raises(Corrupt):
        door.blobs("aud").get(cid, MAX_FILE)
    assert block.read_bytes() == b"damaged"
    with running(tmp_path, swarm_of(node.swarm.key)) as other:
        other.blobs.add(data)
        assert node.connect(other)
        assert door.blobs("aud").get(cid, MAX_FILE) == data
    assert block.read_bytes() == data[:CHUNK_BYTES]


def test_the_bucket_refills_up_to_its_burst_and_debt_is_bounded():
    now = 0.0
    bucket = allowance.Allowance(lambda: now)

    def admitted():
        for count in range(10**4):
            try:
                with bucket.request():
                    pass
            except web.HTTPTooManyRequests:
                return count

    assert admitted() == allowance.BURST
    bucket.spend(10**9)
    now += 2
    assert admitted() == allowance.RATE
    now += 100
    assert admitted() == allowance.BURST


def test_a_flood_is_refused_while_another_member_is_served(start, monkeypatch):
    monkeypatch.setattr(allowance, "RATE", 0.001)
    monkeypatch.setattr(allowance, "BURST", 20)
    door = start()
    with ThreadPoolExecutor(4) as pool:
        flood = pool.map(lambda name: door.post(name, "/rpc", json=call("eth_chainId")), ["ann", "eve"] * 60)
        bob = door.blobs("bob")
        assert bob.get(bob.add(b"served"), 10) == b"served"
        assert Counter(response.status_code for response in flood) == {200: 20, 429: 40, 401: 60}


def test_a_reader_waits_out_the_limit_on_rate(start, monkeypatch):
    monkeypatch.setattr(allowance, "RATE", 20)
    monkeypatch.setattr(allowance, "BURST", 1)
    blobs = start().blobs("ann")
    assert blobs.get(blobs.add(noise(MAX_FILE)), MAX_FILE, timeout_s=1) == noise(MAX_FILE)


def test_requests_that_hang_use_up_only_their_members_share(start):
    release = threading.Event()
    door = start(desk=lambda caller, action, body: json.dumps(action == "quick" or release.wait(60)).encode())
    with ThreadPoolExecutor(allowance.MAX_IN_FLIGHT + 1) as pool:
        slow = [pool.submit(door.post, "ann", "/desk/slow") for _ in range(allowance.MAX_IN_FLIGHT + 1)]
        assert next(as_completed(slow)).result().status_code == 429
        assert door.post("bob", "/desk/quick").json() is True
        release.set()
    assert Counter(each.result().status_code for each in slow) == {200: allowance.MAX_IN_FLIGHT, 429: 1}


def test_silent_strangers_make_room_for_a_member(start, monkeypatch):
    monkeypatch.setattr(listener, "MAX_STRANGERS", 5)
    monkeypatch.setattr(listener, "GREETING_S", 1000)
    door = start()
    silent = [door.stack.enter_context(socket.create_connection(("127.0.0.1", door.port), 60)) for _ in range(20)]
    assert door.post("ann", "/desk/status").ok
    assert all(map(is_closed, silent[:16]))


def test_a_members_new_connection_replaces_its_oldest(start, monkeypatch):
    monkeypatch.setattr(listener, "MAX_CONNECTIONS", 2)
    monkeypatch.setattr("fedledger.hosts.gateway.IDLE_S", 1000)
    monkeypatch.setattr("fedledger.hosts.gateway.REQUEST_S", 2000)  # As in real use, idle connections end first.
    door, held = start(), []
    for _ in range(3):
        held.append(door.connect(head("ann", "/desk/status", 0)))
        assert held[-1].recv(12) == b"HTTP/1.1 200"
    assert is_closed(held[0])


def test_slow_and_idle_connections_are_closed(start, monkeypatch):
    for limit in ("listener.GREETING_S", "gateway.REQUEST_S", "gateway.IDLE_S"):
        monkeypatch.setattr(f"fedledger.hosts.{limit}", 2)
    door = start()
    stalled = [b"", b"POST /rpc HT", head("ann"), head("ann", "/desk/status", 0)]
    assert all(map(is_closed, [door.connect(sent) for sent in stalled]))


def test_callers_that_die_or_babble_leave_nothing_in_the_log(door, caplog):
    missing = f"/api/v0/block/get?timeout=0.1s&arg={cid_of(b'nowhere')}"
    for sent in (b"", b"\x00 not HTTP\r\n\r\n", head("ann") + b"{", head("ann", missing, 0), head("ann", "/desk/a", 0)):
        door.connect(sent).close()
    with socket.create_connection(("127.0.0.1", door.port), 60) as plain:
        plain.sendall(head("ann"))
        assert is_closed(plain)
    assert door.post("ann", missing).status_code == 500
    assert caplog.text == ""
