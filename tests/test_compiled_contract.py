"""The shipped contract: that it is the source's, and what it costs on a real chain."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from eth_account import Account

from fedledger.common import cid
from fedledger.ledger import abi
from fedledger.ledger.contract import Contract
from fedledger.ledger.endpoint import serve
from fedledger.ledger.history import Terms
from fedledger.ledger.local import local_chain
from fedledger.ledger.results import Domain, Result
from fedledger.ledger.rpc import Rpc
from fedledger.ledger.wallet import Wallet, address_of
from fedledger.network.programs import anvil

ROOT = Path(__file__).parent.parent
ETHER = 10**18


def test_the_shipped_copy_is_what_the_source_gives_in_any_folder(tmp_path):
    checkout = tmp_path / "another checkout"
    shutil.copytree(ROOT / "contracts", checkout / "contracts", ignore=shutil.ignore_patterns("out", "cache"))
    (checkout / "ledger").mkdir()
    subprocess.run([sys.executable, checkout / "contracts/build.py"], check=True)
    fresh = (checkout / "ledger/Federation.json").read_bytes() == (ROOT / "ledger/Federation.json").read_bytes()
    assert fresh, "ledger/Federation.json is stale. Run `make contract`."


@pytest.fixture
def chain(tmp_path):
    with local_chain(anvil(), tmp_path / "chain", tmp_path / "anvil.log") as running:
        yield running


@pytest.mark.parametrize("stake_wei", [ETHER, 0])
def test_every_round_of_six_paid_peers_keeps_to_the_gas_limits(chain, stake_wei):
    def send(sender, to, data, value=0):
        nonce = int(chain.anvil.call("eth_getTransactionCount", sender.address, "latest"), 16)
        fields = {"to": to, "data": data, "value": value, "nonce": nonce, "gas": 5_000_000, "gasPrice": 10**10}
        receipt = chain.send(sender.sign_transaction(fields).raw_transaction.to_0x_hex())
        assert receipt["status"] == "0x1"
        return receipt

    accounts = sorted((Account.from_key(key.to_bytes(32)) for key in range(1, 11)), key=lambda a: a.address.lower())
    owner, aggregators, peers = accounts[0], accounts[1:4], accounts[4:]
    chain.fund([account.address for account in accounts], 100 * ETHER)
    file = cid.to_bytes(cid.cid_of(b"any file"))
    terms = (3, 60, 2, stake_wei, ETHER, 86_400, 86_400)
    code = abi.deployment(terms, [each.address for each in aggregators], file, file)
    address = abi.checksummed(send(owner, None, code, 10 * ETHER)["contractAddress"])
    send(owner, address, abi.call("admit", [(peer.address, 100, "peer") for peer in peers]))
    for peer in peers:
        send(peer, address, abi.call("join"), stake_wei)
    send(owner, address, abi.call("start"))

    domain = Domain(int(chain.anvil.call("eth_chainId"), 16), address)
    scores = [(peer.address, 123_456_789) for peer in peers]
    for number in (1, 2, 3):
        receipts = [send(peer, address, abi.call("submit", number, file, 3_999_999)) for peer in peers]
        model = cid.cid_of(bytes([number]))
        result = Result(round=number, model=model, report=model, scores=scores, penalties=())
        signatures = [domain.sign(result, each.key.to_0x_hex()) for each in aggregators[:2]]
        receipts.append(send(aggregators[0], address, abi.call("finalize", result.to_abi(), signatures)))
        gas = [int(receipt["gasUsed"], 16) for receipt in receipts]
        assert max(gas[:-1]) <= 40_000
        assert sum(gas) <= 450_000


def test_no_transaction_of_a_thousand_peers_takes_or_offers_15_million_gas_even_if_all_are_paid_and_slashed(chain):
    keys, file = [f"0x{number:064x}" for number in range(1, 1010)], cid.cid_of(b"any file")
    with serve(chain) as url:
        rpc, signers = Rpc(url), {address_of(key): key for key in keys[:9]}
        owner, peers = Wallet(rpc, keys[0]), sorted((Wallet(rpc, k) for k in keys[9:]), key=lambda w: w.address.lower())
        chain.fund([wallet.address for wallet in (owner, *peers)], 10**6 * ETHER)
        contract = Contract.deploy(rpc, owner, Terms(1, 60, 2, ETHER, ETHER, 60, 600), list(signers), file, file)
        contract.send(owner, "fund", value_wei=1000 * ETHER)
        contract.admit(owner, [(peer.address, 2**32 - 1, "n" * 64) for peer in peers])
        for peer in peers:
            contract.join(peer, ETHER)
        contract.send(owner, "start")
        for peer in peers:
            contract.submit(peer, 1, file, 4.0)
        scores, penalties = [(p.address, 2**63 - 1) for p in peers], [(p.address, True) for p in peers]
        result = Result(round=1, model=cid.cid_of(b"new"), report=file, scores=scores, penalties=penalties)
        signatures = {address: contract.domain.sign(result, key) for address, key in signers.items()}
        contract.send(owner, "vote", result.to_abi(), signatures[owner.address])
        contract.finalize(owner, result, signatures)

        history, held_wei = contract.snapshot()
        assert history.rounds[0].result == result and held_wei == 1000 * ETHER
        assert {(member.earned_wei, member.slashed_wei) for member in history.members.values()} == {(ETHER, ETHER)}
        sent = {event.transaction for event in contract.logs.between(0, contract.logs.confirmed())}
        assert max(int(each["gas"], 16) for each in rpc.call_each("eth_getTransactionByHash", [*sent])) < 15_000_000
