"""The local chain: its journal, its gateway, and signatures as the contract sees them."""

import errno
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest
from eth_account import Account
from eth_account.messages import _hash_eip191_message, encode_defunct, encode_typed_data
from hypothesis import given
from hypothesis import strategies as st

from fedledger.common import cid
from fedledger.common.files import Unreadable
from fedledger.ledger.endpoint import METHODS
from fedledger.ledger.results import Result
from fedledger.ledger.rpc import ChainDown, Refused, Rpc
from fedledger.ledger.signing import Signer
from fedledger.ledger.wallet import NoFunds, Wallet, address_of, balance_wei, has_signed, new_key, sign_text
from fedledger.ledger.watch import Watch
from fedledger.network.home import Home
from fedledger.network.services import services
from support.chains import proxy
from support.world import World

addresses = st.binary(min_size=20, max_size=20).map(lambda raw: "0x" + raw.hex())
cids = st.binary(min_size=36, max_size=36).map(cid.from_bytes)
keys = st.integers(1, 2**255).map(lambda number: f"0x{number:064x}")
TYPES = {
    struct: [dict(zip(("type", "name"), field.split(), strict=True)) for field in fields.split(",")]
    for struct, fields in {
        "Result": "uint32 round,bytes model,bytes report,Score[] scores,Penalty[] penalties",
        "Score": "address peer,int64 amount",
        "Penalty": "address peer,bool slash",
    }.items()
}
results = st.builds(
    Result,
    round=st.integers(1, 2**32 - 1),
    model=cids,
    report=cids,
    scores=st.lists(st.tuples(addresses, st.integers(1 - 2**63, 2**63 - 1)), max_size=3),
    penalties=st.lists(st.tuples(addresses, st.booleans()), max_size=3),
)


@pytest.fixture(scope="module")
def contract(stack, tmp_path_factory):
    return World(stack, tmp_path_factory.mktemp("chain"), start=False).contract


@given(results, keys)
def test_the_contract_and_the_eip_712_library_hash_a_result_as_we_do(contract, result, key):
    number, model, report, scores, penalties = result.to_abi()
    scores = [{"peer": peer, "amount": amount} for peer, amount in scores]
    penalties = [{"peer": peer, "slash": slash} for peer, slash in penalties]
    fields = {"round": number, "model": model, "report": report, "scores": scores, "penalties": penalties}
    where = {"name": "fedledger", "version": "1", "chainId": 31337, "verifyingContract": contract.address}
    message = encode_typed_data(where, TYPES, fields)
    assert contract.read("digest", result.to_abi())[0] == _hash_eip191_message(message)
    assert contract.domain.sign(result, key) == Account.sign_message(message, key).signature
    assert Result.from_abi(*result.to_abi()) == result


@given(keys, st.none() | keys, st.binary(max_size=300), st.lists(st.integers(0, 2**63), min_size=4, max_size=4))
def test_transactions_are_signed_as_eth_account_signs_them(key, payee, data, numbers):
    fields = dict(zip(("nonce", "gasPrice", "gas", "value"), numbers, strict=True), data="0x" + data.hex())
    fields |= {"chainId": 1 + numbers[0] % 2**40} | ({"to": address_of(payee)} if payee else {})
    assert Signer(key).transaction(fields) == Account.sign_transaction(fields, key).raw_transaction
    assert address_of(key) == Account.from_key(key).address


@given(keys, st.text())
def test_texts_are_signed_as_eth_account_signs_them(key, text):
    assert (signature := sign_text(key, text)) == Account.sign_message(encode_defunct(text=text), key).signature.hex()
    assert has_signed(address_of(key), text, signature)
    assert not has_signed(address_of(key), text + ".", signature) and not has_signed(address_of(key), text, "no")


def test_web3_is_loaded_only_for_a_chain_elsewhere_and_leaves_the_recursion_limit(stack):
    code = f"""
import sys
from fedledger.ledger import contract, endpoint, rpc, watch
limit = sys.getrecursionlimit()
for url in {stack.rpc!r}, {stack.rpc.replace("//", "//user:word@")!r}:
    print(rpc.Rpc(url).chain_id, bool({{"web3", "eth_account"}} & {{*sys.modules}}), sys.getrecursionlimit() == limit)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "31337 False True\n31337 True True\n"


@given(results, st.binary(min_size=64, max_size=64), st.sampled_from([0, 27, 28]))
def test_only_a_real_signature_names_its_signer(contract, result, junk, v):
    key = new_key()
    assert contract.domain.signer(result, contract.domain.sign(result, key)) == address_of(key)
    assert contract.domain.signer(result, junk + bytes([v])) != address_of(key)


@pytest.mark.parametrize("method", ["anvil_setBalance", "evm_mine", "eth_sendTransaction"])
def test_the_gateway_refuses_cheat_methods(stack, method):
    with pytest.raises(Refused, match="does not serve"):
        Rpc(stack.rpc).call(method)


def test_a_refusal_names_the_contracts_error(world):
    w = world()
    w.submit(0)
    with pytest.raises(Refused, match="AlreadyAnswered"):
        w.submit(0)
    w.submit(1)


@contextmanager
def killed_at_the_end(home):
    before = set(psutil.Process().children())
    with services(home) as stack:
        yield stack
        for child in set(psutil.Process().children()) - before:
            os.kill(child.pid, signal.SIGKILL)


def test_history_is_whole_after_a_stop_a_kill_and_a_torn_journal(tmp_path):
    home = Home(tmp_path)

    def resume(stack):
        w.contract.rpc.__init__(stack.rpc)
        w.blobs.__init__(stack.ipfs)
        for wallet in w.owner, *w.peers:
            wallet._rpc = w.contract.rpc
        assert (w.ledger().peers(), w.ledger().rounds()) == seen
        w.finish_round()
        watch.wait(0)
        assert vars(watch.history) == vars(w.history)
        return w.ledger().peers(), w.ledger().rounds()

    with services(home) as stack:
        w = World(stack, tmp_path)
        watch = Watch(w.contract)  # To which no restart may look like a reorganisation.
        w.finish_round()
        seen = w.ledger().peers(), w.ledger().rounds()
    with killed_at_the_end(home) as stack:
        seen = resume(stack)
    with (tmp_path / "chain/journal.jsonl").open("ab") as journal:
        journal.write(b'{"format":1,"ti')
    with services(home) as stack:
        seen = resume(stack)
    (tmp_path / "chain/archive.sqlite").write_text("{}")
    with services(home) as stack:
        resume(stack)
        assert w.audit().rounds == 4


def test_a_transaction_with_a_gap_in_its_nonce_leaves_nothing_behind(tmp_path):
    with services(Home(tmp_path), ipfs=False) as stack:
        stack.chain.fund([address_of(key := new_key())], 10**18)
        before = (tmp_path / "chain/journal.jsonl").read_bytes()
        fields = {"to": address_of(key), "gas": 21_000, "gasPrice": 10**10, "chainId": 31337, "nonce": 1}
        with pytest.raises(Refused, match="too high"):
            stack.chain.send(Account.sign_transaction(fields, key).raw_transaction.to_0x_hex())
        assert (tmp_path / "chain/journal.jsonl").read_bytes() == before
        stack.chain.send(Account.sign_transaction(fields | {"nonce": 0}, key).raw_transaction.to_0x_hex())
        assert stack.chain.anvil.number("eth_getTransactionCount", address_of(key), "latest") == 1


def test_the_gas_price_does_not_compound_from_one_wallet_to_the_next(tmp_path):
    with services(Home(tmp_path), ipfs=False) as stack:
        stack.chain.fund([address_of(key := new_key())], 10**20)
        for _ in range(60):
            Wallet(Rpc(stack.rpc), key).transfer(address_of(key), 1)
        assert stack.chain.anvil.number("eth_gasPrice") < 5 * 10**9


def test_a_changed_digit_in_the_journal_stops_the_chain(tmp_path):
    with killed_at_the_end(Home(tmp_path)) as stack:
        stack.chain.fund([address_of(new_key())], 0x777)
    journal = tmp_path / "chain/journal.jsonl"
    journal.write_text(journal.read_text().replace('"0x777"', '"0x778"'))
    with pytest.raises(Unreadable, match="checksum"), services(Home(tmp_path), ipfs=False):
        pass


def test_the_clock_is_right_after_a_start_from_a_snapshot(tmp_path):
    with services(Home(tmp_path), ipfs=False) as stack:
        stack.chain.fund([address_of(new_key())], 1)
    before = int(time.time())
    with services(Home(tmp_path), ipfs=False) as stack:
        assert int(stack.chain.anvil.call("eth_getBlockByNumber", "pending", False)["timestamp"], 16) >= before


def test_a_journal_of_a_later_format_is_refused(tmp_path):
    (tmp_path / "chain").mkdir()
    (tmp_path / "chain/journal.jsonl").write_text('{"format": 2}\n')
    with pytest.raises(Unreadable, match="has format 2"), services(Home(tmp_path), ipfs=False):
        pass


@pytest.fixture
def granted(tmp_path):
    """A new chain, and the key of its first caller."""
    with services(Home(tmp_path), ipfs=False) as stack:
        rpc, key = Rpc(stack.rpc), new_key()
        assert rpc.call("fedledger_grant", address_of(key)) is True
        yield stack.chain, rpc, key


def test_only_a_new_chains_first_caller_is_granted_funds(tmp_path):
    first, second = address_of(new_key()), address_of(new_key())
    for callers in [first, second], [second, first]:
        with services(Home(tmp_path), ipfs=False) as stack:
            rpc = Rpc(stack.rpc)
            with pytest.raises(Refused):
                rpc.call("fedledger_grant", "nobody")
            for caller in callers:
                rpc.call("fedledger_grant", caller)
            assert (balance_wei(rpc, first), balance_wei(rpc, second)) == (10**30, 0)
    assert "fedledger_grant" not in METHODS


def test_a_transaction_takes_one_round_trip(granted):
    _, rpc, key = granted
    asked = []
    with proxy(rpc, lambda request, forward: asked.append(request["method"]) or forward(request)) as counted:
        wallet = Wallet(counted, key)
        for _ in range(2):
            asked.clear()
            wallet.send(wallet.address, "0x", gas=21_000)
    assert asked == ["eth_sendRawTransactionSync"]


def test_two_wallets_with_one_key_lose_and_repeat_nothing(granted):
    _, rpc, key = granted
    payee = address_of(new_key())
    with ThreadPoolExecutor() as pool:
        list(
            pool.map(lambda wallet: [wallet.transfer(payee, 1) for _ in range(8)], [Wallet(rpc, key), Wallet(rpc, key)])
        )
    assert balance_wei(rpc, payee) == 16


def test_a_transaction_without_funds_says_so_and_leaves_nothing_in_the_journal(granted, tmp_path):
    _, rpc, key = granted
    before = (tmp_path / "chain/journal.jsonl").read_bytes()
    with pytest.raises(NoFunds, match="it has 0 ether"):
        Wallet(rpc, new_key()).send(address_of(key), "0x", gas=21_000)
    assert (tmp_path / "chain/journal.jsonl").read_bytes() == before


def test_a_full_disk_is_named_and_the_chain_goes_on_once_there_is_room(granted, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    _, rpc, key = granted
    wallet, payee = Wallet(rpc, key), address_of(new_key())
    with monkeypatch.context() as patch, pytest.raises(ChainDown, match=r"journal.*No space left"):
        patch.setattr(os, "fsync", full)
        wallet.transfer(payee, 1)
    wallet.transfer(payee, 2)
    assert balance_wei(rpc, payee) == 2


def test_a_dead_anvil_is_no_refusal(granted):
    chain, rpc, key = granted
    wallet = Wallet(rpc, key)
    wallet.transfer(wallet.address, 1)
    chain._child.process.kill()
    chain._child.process.wait()
    with pytest.raises(ChainDown, match=r"503.*no EVM node answers"):
        wallet.send(wallet.address, "0x", gas=21_000)
