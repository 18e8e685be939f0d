"""The local chain's archive: that it answers as Anvil does, and that saving and losing it change no block."""

import shutil
import sqlite3
from contextlib import closing, contextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedledger.common import cid
from fedledger.common.errors import FedledgerError
from fedledger.ledger import abi, archive, endpoint, local
from fedledger.ledger.contract import Contract
from fedledger.ledger.endpoint import READS, serve
from fedledger.ledger.history import Terms
from fedledger.ledger.journal import Journal
from fedledger.ledger.rpc import ChainDown, Refused, Rpc
from fedledger.ledger.wallet import Wallet, address_of, balance_wei, new_key
from fedledger.ledger.watch import Watch
from fedledger.network import programs
from support.chains import anvil, proxy

KEYS = [f"0x{number:064x}" for number in (1, 2, 3)]
PEERS = [address_of(key) for key in KEYS]
FILE = cid.cid_of(b"any file")


@contextmanager
def running(folder):
    with local.local_chain(programs.anvil(), folder, folder.with_suffix(".log")) as chain, serve(chain) as url:
        yield chain, Rpc(url)


def begin(chain, rpc):
    """A federation whose first round has closed."""
    chain.fund(PEERS, 10**20)
    wallets = [Wallet(rpc, key) for key in KEYS]
    contract = Contract.deploy(rpc, wallets[0], Terms(2, 60, 2, 0, 1, 60, 600), PEERS[:1], FILE, FILE)
    contract.admit(wallets[0], [(peer, 1, "peer") for peer in PEERS])
    for wallet in wallets:
        contract.join(wallet, 0)
    contract.send(wallets[0], "start")
    for wallet in wallets:
        contract.submit(wallet, 1, FILE, 1.0)
    return contract


def pay_in(contract, times):
    for _ in range(times):
        contract.send(Wallet(contract.rpc, KEYS[0]), "fund", value_wei=1)


def everything(rpc):
    blocks = [rpc.call("eth_getBlockByNumber", hex(n), True) for n in range(rpc.number("eth_blockNumber") + 1)]
    receipts = rpc.call_each("eth_getTransactionReceipt", [t["hash"] for b in blocks for t in b["transactions"]])
    return blocks, receipts, rpc.call("eth_getLogs", {"fromBlock": "earliest"})


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """The local chain, a plain Anvil that has mined the same journal, and the contract on both."""
    folder = tmp_path_factory.mktemp("twins")
    with running(folder / "chain") as (chain, rpc), anvil(folder, "--no-mining", "--timestamp", "0") as plain:
        contract = begin(chain, rpc)
        for entry, _ in Journal(folder / "chain/journal.jsonl").entries(0):
            plain.batch([(entry.method, call) for call in entry.calls])
            plain.call("evm_mine", entry.time)
        yield rpc, plain, contract


def choices(values):
    return st.none() | st.sampled_from(values) | st.lists(st.sampled_from(values), max_size=3)


@given(
    ends=st.lists(st.integers(0, 10), min_size=2, max_size=2).map(sorted),
    ours=st.lists(st.booleans(), max_size=2),
    topics=st.tuples(
        choices([abi.topic(name) for name in ("Submitted", "Joined", "RoundClosed")]),
        choices([f"0x{1:064x}", f"0x{PEERS[0][2:]:0>64}"]),
        choices([f"0x{peer[2:]:0>64}" for peer in PEERS]),
    ),
    depth=st.integers(0, 3),
)
def test_a_filter_finds_the_logs_that_anvil_finds(twins, ends, ours, topics, depth):
    addresses = [twins[2].address if each else PEERS[0] for each in ours]
    query = {"fromBlock": hex(ends[0]), "toBlock": hex(ends[1]), "address": addresses, "topics": topics[:depth]}
    found, expected = ([log | {"blockHash": 0} for log in rpc.call("eth_getLogs", query)] for rpc in twins[:2])
    assert found == expected


def test_blocks_transactions_and_gas_are_found_by_their_hashes(twins):
    rpc, plain, contract = twins
    blocks, receipts, logs = everything(rpc)
    [sent], name = blocks[-1]["transactions"], blocks[-1]["hash"]
    assert rpc.call("eth_getBlockByHash", name, False) == blocks[-1] | {"transactions": [sent["hash"]]}
    assert rpc.call("eth_getLogs", {"blockHash": name}) == rpc.call("eth_getLogs", {}) == receipts[-1]["logs"]
    assert logs == [log for receipt in receipts for log in receipt["logs"]]
    assert rpc.call("eth_getTransactionByHash", sent["hash"]) == sent
    assert rpc.call("eth_getTransactionReceipt", name) is rpc.call("eth_getBlockByNumber", "0xfff", False) is None
    rounds = contract.history().rounds
    assert contract.gas(rounds) == Contract(plain, contract.address).gas(rounds)


def test_too_many_logs_are_refused_and_come_in_parts(twins, monkeypatch):
    rpc, _, contract = twins
    whole = vars(contract.history())
    monkeypatch.setattr(archive, "MAX_LOG_BYTES", 1000)
    with pytest.raises(Refused, match="smaller range"):
        rpc.call("eth_getLogs", {"fromBlock": "0x0"})
    assert vars(Contract(rpc, contract.address).history()) == whole


def test_a_batch_cannot_multiply_the_limit_on_an_answer(twins, monkeypatch):
    everything = "eth_getLogs", [{"fromBlock": "0x0"}]
    monkeypatch.setattr(endpoint, "MAX_BATCH_BYTES", 1000)
    assert twins[0].batch([("eth_chainId", []), everything])[1]
    with pytest.raises(Refused, match="less at once"):
        twins[0].batch([everything] * 2)


def test_a_revert_that_is_cut_short_names_no_error():
    whole = abi._hash("error", "WrongRound")[:10] + f"{1:064x}{2:064x}"
    assert [abi.error(whole[:end]) for end in (None, -1, -2)] == ["WrongRound(1, 2)", None, None]


words = st.sampled_from([None, True, 7, "", "latest", "0x", "0x1", "0x" + "f" * 16, "0x" + "f" * 64, "0x" + "g" * 64])
fields = st.sampled_from(["address", "topics", "fromBlock", "toBlock", "blockHash"])
junk = st.recursive(words, lambda inner: st.lists(inner, max_size=5) | st.dictionaries(fields, inner), max_leaves=6)


@given(st.lists(junk, max_size=2))
def test_any_parameters_get_an_answer_or_a_refusal(twins, params):
    for method in sorted(READS):
        try:
            twins[0].call(method, *params)
        except Refused as refusal:
            assert str(refusal)


def test_saves_kills_and_a_lost_archive_change_no_block(tmp_path, monkeypatch):
    monkeypatch.setattr(local, "SAVE_EVERY", 4)
    with running(tmp_path / "chain") as (chain, rpc):
        contract = begin(chain, rpc)
        watch = Watch(contract, stream=True)
        pay_in(contract, 4)
        watch.wait(0)
        assert vars(watch.history) == vars(contract.history())
        seen = everything(rpc)
        assert len(seen[0]) == 15 and chain.anvil.call("eth_getBlockByNumber", "0xb", False) is None
        shutil.copytree(tmp_path / "chain", tmp_path / "killed")
    with pytest.raises(ChainDown, match="connection to the chain was lost"):
        while True:
            watch.wait(60)
    shutil.copytree(tmp_path / "chain", tmp_path / "lost", ignore=shutil.ignore_patterns("archive*"))

    mined, mine = [], local.LocalChain._mine
    monkeypatch.setattr(local.LocalChain, "_mine", lambda self, entry: mined.append(entry) or mine(self, entry))
    monkeypatch.setattr(local, "SAVE_EVERY", 5)
    for name, replayed in ("chain", 0), ("killed", 2), ("lost", 14):
        mined.clear()
        with running(tmp_path / name) as (_, rpc):
            assert everything(rpc) == seen and len(mined) == replayed


def test_the_chain_goes_on_while_its_archive_has_no_room(tmp_path, monkeypatch):
    def full(self, *_):
        self._db.rollback()  # As SQLite does.
        raise FedledgerError("database or disk is full")

    monkeypatch.setattr(local, "SAVE_EVERY", 4)
    with running(tmp_path / "chain") as (chain, rpc):
        contract = begin(chain, rpc)
        monkeypatch.setattr(archive.Archive, "save", full)
        pay_in(contract, 7)
        seen = everything(rpc)
        assert contract.history().pool_wei == 7
    monkeypatch.undo()
    with running(tmp_path / "chain") as (_, rpc):
        assert everything(rpc) == seen


def test_a_changed_log_and_a_shortened_journal_are_named(tmp_path):
    with running(tmp_path / "chain") as (chain, rpc):
        address = begin(chain, rpc).address
    with closing(sqlite3.connect(tmp_path / "chain/archive.sqlite")) as db, db:
        db.execute("UPDATE logs SET body = CAST(replace(body, '0001', '0002') AS BLOB)")
    with running(tmp_path / "chain") as (_, rpc), pytest.raises(ChainDown, match=r"archive\.sqlite is damaged"):
        Contract(rpc, address).history()
    (tmp_path / "chain/journal.jsonl").write_text("")
    with pytest.raises(FedledgerError, match="lost its end"), running(tmp_path / "chain"):
        pass


def test_a_client_outlasts_a_restart_of_its_node(tmp_path):
    with running(tmp_path / "chain") as (chain, rpc):
        chain.fund([address_of(new_key())], 1)
        assert rpc.number("eth_blockNumber") == 1
    with pytest.raises(ChainDown, match="has stopped"):
        rpc.number("eth_blockNumber")
    with running(tmp_path / "chain") as (chain, _), serve(chain, port=int(rpc.url.rpartition(":")[2])):
        assert rpc.number("eth_blockNumber") == 1


def test_a_transaction_that_a_proxy_delivers_twice_pays_once(tmp_path):
    def twice(request, forward):
        if request["method"].startswith("eth_send") and not doubled:
            doubled.append(forward(request))
        return forward(request)

    doubled = []
    with running(tmp_path / "chain") as (chain, rpc), proxy(rpc, twice) as far:
        chain.fund(PEERS[:1], 10**20)
        assert Wallet(far, KEYS[0]).transfer(PEERS[1], 5) == doubled[0]["result"]
        assert balance_wei(rpc, PEERS[1]) == 5


@pytest.mark.parametrize("user", ["", "user:word@"], ids=["bare", "web3"])
def test_a_deeply_nested_answer_is_a_chain_that_is_down(twins, monkeypatch, user):
    monkeypatch.setattr(endpoint, "_result", lambda *_: b"[" * 100_000 + b"]" * 100_000)
    with pytest.raises(ChainDown):
        Rpc(twins[0].url.replace("//", f"//{user}")).call("eth_chainId")
