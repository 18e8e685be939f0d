import json
import select
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import permutations

import pytest

from fedledger.common.cid import CHUNK_BYTES, cid_of
from fedledger.common.errors import BadInput, FedledgerError
from fedledger.storage.blobs import Corrupt, Missing
from fedledger.storage.local import Swarm, new_swarm_key
from support.faulty import until
from support.kubo import noise, running, swarm_of

KEY = new_swarm_key()
PLENTY = 2**30


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    with ExitStack() as stack:
        three = [stack.enter_context(running(tmp_path_factory.mktemp("swarm"), swarm_of(KEY))) for _ in range(3)]
        until(lambda: all(one.connect(other) for one, other in permutations(three, 2)))
        yield three


@contextmanager
def cable(port):
    """A relay for one connection. Once the event is set it passes nothing on, and tells neither end."""
    cut, done = threading.Event(), threading.Event()

    def relay():
        with suppress(OSError), server.accept()[0] as near, socket.create_connection(("127.0.0.1", port)) as far:
            server.close()
            while not cut.is_set():
                for end in select.select([near, far], [], [], 0.01)[0]:
                    if not cut.is_set():
                        (far if end is near else near).sendall(end.recv(2**16))
            done.wait()

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=relay, daemon=True).start()
        try:
            yield server.getsockname()[1], cut
        finally:
            cut.set()
            done.set()


def test_a_file_that_one_node_holds_reaches_the_others(nodes):
    for number, holder in enumerate(nodes):
        data = noise(2 * CHUNK_BYTES + number)
        cid = holder.blobs.add(data)
        assert all(node.blobs.get(cid, PLENTY) == data for node in nodes)
    with pytest.raises(Missing):
        nodes[0].blobs.get(cid_of(b"nowhere"), PLENTY, timeout_s=0.1)


def test_a_node_talks_only_to_its_swarm_and_only_by_tcp(nodes):
    node = nodes[0]
    assert node.blobs.node_id() == node.id
    assert "Swarm is limited to private network" in (node.repository.parent / "log").read_text()
    assert node.process.environ()["LIBP2P_FORCE_PNET"] == "1"
    sockets = node.process.net_connections("inet")
    assert {(each.type, each.laddr.ip) for each in sockets} == {(socket.SOCK_STREAM, "127.0.0.1")}
    assert {each.laddr.port for each in sockets if not each.raddr} == {node.swarm.port, int(node.url.split(":")[-1])}
    peers = json.loads(node.ipfs("swarm", "peers", "--enc=json"))["Peers"]
    assert {peer["Peer"] for peer in peers} == {other.id for other in nodes[1:]}


def test_a_node_with_another_key_is_kept_out_and_keeps_its_damaged_block(nodes, tmp_path):
    cid = nodes[0].blobs.add(b"for members")
    with running(tmp_path, swarm_of(new_swarm_key())) as outsider:
        assert not outsider.connect(nodes[0])
        assert not nodes[0].connect(outsider)
        with pytest.raises(Missing):
            outsider.blobs.get(cid, PLENTY, timeout_s=0.3)
        outsider.blobs.add(b"for members")
        outsider.path_of(b"for members").write_bytes(b"damaged")
        with pytest.raises(Corrupt):
            outsider.blobs.get(cid, PLENTY)
        assert outsider.path_of(b"for members").read_bytes() == b"damaged"


def test_a_node_that_was_offline_joins_and_answers_a_want_that_is_older(nodes, tmp_path):
    swarm, asker = swarm_of(KEY), nodes[0]
    with running(tmp_path) as late:
        cid = late.blobs.add(noise(5000))
    with ThreadPoolExecutor() as pool:
        wanted = pool.submit(asker.blobs.get, cid, PLENTY, 60)
        until(lambda: cid in asker.ipfs("bitswap", "wantlist"))
        for _ in range(5):  # Each failure lengthens libp2p's backoff.
            assert not asker.blobs.connect("localhost", swarm.port, late.id)
        with running(tmp_path, swarm) as late:
            assert asker.blobs.connect("localhost", swarm.port, late.id)
            assert wanted.result() == noise(5000)
            late.process.kill()
            until(lambda: not asker.connect(late))
    with running(tmp_path, swarm) as late:
        assert asker.connect(late)
        assert asker.blobs.get(late.blobs.add(b"after a restart"), PLENTY) == b"after a restart"
    with running(tmp_path) as late:
        assert json.loads(late.ipfs("diag", "sys"))["net"]["online"] is False


def test_a_connection_that_died_in_silence_is_replaced(nodes, tmp_path):
    with running(tmp_path, swarm_of(KEY)) as far, cable(far.swarm.port) as (port, cut):
        assert far.blobs.node_id() == far.id
        assert nodes[0].blobs.connect("127.0.0.1", port, far.id)
        cut.set()
        assert [nodes[0].connect(far) for _ in range(3)] == [False, False, True]
        far.connect(nodes[0])
        assert nodes[0].blobs.get(far.blobs.add(noise(6000)), PLENTY, 30) == noise(6000)


@pytest.mark.parametrize("part", ["only block", "shared leaf", "root"])
def test_a_damaged_block_is_fetched_again_and_stays_pinned(nodes, part):
    sick, well = nodes[:2]
    start = noise(7000) if part == "only block" else noise(CHUNK_BYTES + len(part))
    files = [start + b"one", start + b"two"]
    cids = [sick.blobs.add(data) for data in files]
    well.blobs.add(files[0])
    good = files[0][:CHUNK_BYTES] if part != "root" else sick.blobs.block(cids[0], 10)
    sick.path_of(good).write_bytes(b"damaged")
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda _: sick.blobs.get(cids[0], PLENTY), range(4))) == [files[0]] * 4
    assert sick.path_of(good).read_bytes() == good
    assert sick.ipfs("pin", "ls", "--type=recursive", *cids).count("recursive") == 2


def test_a_damaged_block_with_no_good_copy_is_corrupt_until_one_appears(nodes):
    sick, data = nodes[0], noise(8000)
    cid = sick.blobs.add(data)
    sick.path_of(data).write_bytes(b"damaged")
    with pytest.raises(Corrupt):
        sick.blobs.get(cid, PLENTY, timeout_s=2)
    nodes[2].blobs.add(data)
    assert sick.blobs.get(cid, PLENTY) == data
    assert sick.ipfs("pin", "ls", cid) == f"{cid} recursive"


def test_a_taken_port_and_a_bad_key_are_named(nodes, tmp_path):
    with pytest.raises(FedledgerError, match="address already in use"), running(tmp_path, nodes[0].swarm):
        pass
    with pytest.raises(BadInput, match="swarm key"):
        Swarm("", "127.0.0.1", 1)
