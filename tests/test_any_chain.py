"""The chain client on endpoints that drop transactions, limit queries and take blocks back."""

import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from fedledger.common import cid
from fedledger.common.access import Access
from fedledger.common.errors import FedledgerError
from fedledger.hosts.member import Member, Rewritten, Seen
from fedledger.ledger import wallet as wallets
from fedledger.ledger import watch as watches
from fedledger.ledger.contract import Contract
from fedledger.ledger.rpc import ChainDown, Refused, Reorganised, Rpc
from fedledger.ledger.wallet import NoFunds, Wallet, address_of, balance_wei, new_key
from fedledger.ledger.watch import Watch
from fedledger.node.owner import terms_of
from fedledger.plan import WEI
from fedledger.planfile import load_plan
from support.chains import anvil, ganache, proxy, refusal
from support.deployment import Deployment

POOL_WEI = 1000


@pytest.fixture(autouse=True)
def brisk(monkeypatch):
    monkeypatch.setattr(wallets, "POLL_S", 0.02)
    monkeypatch.setattr(watches, "POLL_S", 0.02)


@pytest.fixture
def background():
    pool = ThreadPoolExecutor()
    yield pool.submit
    pool.shutdown(wait=False)


@pytest.fixture
def rpc(tmp_path):
    with anvil(tmp_path) as started:
        yield started


def rich_key(rpc, method="anvil_setBalance"):
    key = new_key()
    rpc.call(method, address_of(key), hex(100 * WEI))
    return key


def nobody():
    return address_of(new_key())


def deploy(rpc, owner):
    terms, file = terms_of(load_plan(None, []).published), cid.from_bytes(bytes(36))
    contract = Contract.deploy(rpc, owner, terms, sorted((nobody() for _ in range(3)), key=str.lower), file, file)
    contract.send(owner, "fund", value_wei=POOL_WEI)
    return contract


@pytest.fixture
def owner(rpc):
    return Wallet(rpc, rich_key(rpc))


@pytest.fixture
def contract(rpc, owner):
    return deploy(rpc, owner)


def until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return value


def mine(rpc, blocks=1):
    rpc.call("anvil_mine", hex(blocks))


def mining(rpc, future):
    """A call's result, with blocks made until it has one."""
    until(lambda: future.done() or mine(rpc))
    return future.result()


def pending(rpc):
    return [each for account in rpc.call("txpool_content")["pending"].values() for each in account.values()]


# Transactions


def test_a_dropped_transaction_is_sent_again(rpc, owner, background):
    rpc.call("evm_setAutomine", False)
    sending = background(owner.transfer, payee := nobody(), 7)
    [first] = until(lambda: pending(rpc))
    rpc.call("anvil_dropTransaction", first["hash"])
    assert mining(rpc, sending)["transactionHash"] == first["hash"]
    assert balance_wei(rpc, payee) == 7


def test_a_stuck_transaction_offers_more_up_to_a_limit(rpc, owner, background, monkeypatch):
    monkeypatch.setattr(wallets, "STUCK_S", 0)
    rpc.call("evm_setAutomine", False)
    market, prices = rpc.number("eth_gasPrice"), []

    def note(request, forward):
        answer = forward(request)
        if request["method"] == "eth_sendRawTransaction":
            prices.extend(int(each["gasPrice"], 16) for each in pending(rpc))
        return answer

    with proxy(rpc, note) as noted:
        sending = background(Wallet(noted, rich_key(rpc)).transfer, payee := nobody(), 7)
        until(lambda: len(prices) > 10)
        assert prices[0] < 2 * market and 3 * market < prices[-1] <= 4 * market
        assert int(mining(rpc, sending)["effectiveGasPrice"], 16) == max(prices)
    assert balance_wei(rpc, payee) == 7


def test_a_transaction_that_is_never_mined_is_given_up(rpc, owner, monkeypatch):
    monkeypatch.setattr(wallets, "MINED_S", 0.2)
    rpc.call("evm_setAutomine", False)
    with pytest.raises(ChainDown, match="was not mined"):
        owner.transfer(nobody(), 7)


@pytest.mark.parametrize("stuck", [False, True])
def test_what_an_earlier_process_left_pending_is_awaited_or_outbid(rpc, background, monkeypatch, stuck):
    key, earlier, later, offers = rich_key(rpc), nobody(), nobody(), []
    rpc.call("evm_setAutomine", False)
    with monkeypatch.context() as patch, pytest.raises(ChainDown):
        patch.setattr(wallets, "MINED_S", 0)
        Wallet(rpc, key).transfer(earlier, 1)
    monkeypatch.setattr(wallets, "STUCK_S", 0 if stuck else 600)

    def note(request, forward):
        answer = forward(request)
        if request["method"] == "eth_sendRawTransaction":
            offers.append(answer)
        return answer

    with proxy(rpc, note) as noted:
        sending = background(Wallet(noted, key).transfer, later, 2)
        until(lambda: len(offers) > stuck)
        assert "error" in offers[0]
        mining(rpc, sending)
    assert (balance_wei(rpc, earlier), balance_wei(rpc, later)) == (0 if stuck else 1, 2)


def test_two_wallets_with_one_key_lose_and_repeat_nothing(tmp_path, background):
    with anvil(tmp_path, "--block-time", "0.1") as rpc:
        key, payee = rich_key(rpc), nobody()
        senders = [background(lambda w: [w.transfer(payee, 1) for _ in range(3)], Wallet(rpc, key)) for _ in range(2)]
        assert len({receipt["transactionHash"] for sender in senders for receipt in sender.result()}) == 6
        assert balance_wei(rpc, payee) == 6


@pytest.mark.parametrize("gas", [None, 21_000])
def test_a_lack_of_funds_is_named(rpc, owner, gas):
    with pytest.raises(NoFunds, match=f"{owner.address} lacks funds: it has 100 ether, and needs at least 200"):
        owner.send(nobody(), "0x", 200 * WEI, gas)
    with pytest.raises(NoFunds, match="it has 0 ether"):
        Wallet(rpc, new_key()).send(nobody(), "0x", 0, gas)


# Limits and failures of the endpoint


@pytest.mark.parametrize("limit", ["blocks", "results", "size"])
def test_limits_on_queries_and_batches_change_nothing(rpc, owner, contract, limit):
    for amount_wei in range(1, 9):
        contract.send(owner, "fund", value_wei=amount_wei)
        mine(rpc, amount_wei % 3 * 4 + 1)
    refused = []

    def limited(request, forward):
        answer = forward(request)
        if isinstance(request, list):
            return refusal("batch too large") if len(request) > 3 else answer
        if request["method"] == "eth_getLogs":
            [query] = request["params"]
            blocks = int(query["toBlock"], 16) - int(query["fromBlock"], 16) + 1
            if blocks > 5 if limit == "blocks" else len(answer["result"]) > 2:
                refused.append(query)
                return {"blocks": (400, refusal("range")), "results": refusal("too many"), "size": (413, "")}[limit]
        return answer

    with proxy(rpc, limited) as hosted:
        far = Contract(hosted, contract.address)
        history, held_wei = far.snapshot()
        assert refused and history.pool_wei == held_wei == POOL_WEI + 36
        assert vars(Watch(far).history) == vars(history) == vars(contract.history())
        sent = [event.transaction for event in far.logs.between(0, far.logs.confirmed())]
        rounds = [SimpleNamespace(transactions=[each]) for each in sent]
        assert far.gas(rounds) == [int(rpc.call("eth_getTransactionReceipt", each)["gasUsed"], 16) for each in sent]


@pytest.mark.parametrize(
    ("status", "kind", "words"),
    [
        (401, FedledgerError, "does not know this member"),
        (403, FedledgerError, "does not know this member"),
        (429, ChainDown, "HTTP 429"),
        (502, ChainDown, "the cause"),
    ],
)
def test_an_http_error_is_never_a_refusal(rpc, tmp_path, monkeypatch, status, kind, words):
    monkeypatch.setattr("fedledger.ledger.rpc.BUSY_PAUSES_S", (0, 0))
    with proxy(rpc, lambda *_: (status, refusal("the cause"))) as door, pytest.raises(kind, match=words) as raised:
        Rpc(door.url, access=Access(tmp_path / "certificate.pem", "token")).call("eth_chainId")
    assert raised.type is kind


def test_a_busy_moment_is_waited_out_and_a_tls_failure_is_named(rpc):
    busy = [(429, "")] * 2
    with proxy(rpc, lambda request, forward: busy.pop() if busy else forward(request)) as door:
        assert door.number("eth_chainId") == 31337 and not busy
    with pytest.raises(ChainDown, match="SSL"):
        Rpc(rpc.url.replace("http:", "https:")).call("eth_chainId")


def test_a_watch_outlasts_a_few_failed_polls_and_reads_logs_only_for_new_blocks(rpc, owner, contract):
    failures, asked = [], []

    def flaky(request, forward):
        asked.append(request["method"])
        return failures.pop() if failures else forward(request)

    with proxy(rpc, flaky) as hosted:
        watch = Watch(Contract(hosted, contract.address))
        asked.clear()
        watch.wait(0.1)
        assert set(asked) == {"eth_blockNumber"}
        contract.send(owner, "fund", value_wei=1)
        failures += [(503, ""), refusal("slow down")]
        watch.wait(60)
        assert watch.history.pool_wei == POOL_WEI + 1
        failures += [refusal("slow down")] * watches.FAILED_POLLS
        with pytest.raises(ChainDown, match="slow down"):
            watch.wait(60)


# Reorganisations


def test_a_shallow_reorganisation_is_never_seen_and_its_transaction_is_sent_again(rpc, owner, contract, background):
    careful = Contract(rpc, contract.address, confirmations=3)
    with pytest.raises(ChainDown, match="3 confirmations yet"):
        careful.history()
    mine(rpc, 3)
    watch = Watch(careful)
    rpc.call("evm_setAutomine", False)
    sending = background(careful.send, owner, "fund", value_wei=5)
    until(lambda: pending(rpc))
    mine(rpc, 3)
    watch.wait(0.1)
    assert contract.history().pool_wei == POOL_WEI + 5 and not sending.done()
    assert watch.history.pool_wei == careful.snapshot()[1] == POOL_WEI

    rpc.call("anvil_reorg", 3, [])
    assert contract.history().pool_wei == POOL_WEI
    mining(rpc, sending)
    watch.wait(0)
    assert watch.history.pool_wei == careful.snapshot()[1] == POOL_WEI + 5


@pytest.mark.parametrize("method", ["anvil_reorg", "anvil_rollback"])
def test_a_deep_reorganisation_is_an_error_only_if_it_takes_events(rpc, owner, contract, method):
    def take_back(blocks):
        rpc.call(method, blocks, *([[]] if method == "anvil_reorg" else []))
        rpc.call("evm_increaseTime", 10)
        mine(rpc)

    contract.send(owner, "fund", value_wei=1)
    mine(rpc, 4)
    watch = Watch(Contract(rpc, contract.address))
    take_back(3)
    contract.send(owner, "fund", value_wei=2)
    watch.wait(60)
    assert watch.history.pool_wei == POOL_WEI + 3
    mine(rpc, 2)
    watch.wait(0.1)
    take_back(3)
    with pytest.raises(Reorganised, match="confirmed events are gone"):
        watch.wait(60)
    assert Watch(contract).history.pool_wei == POOL_WEI + 1


def test_an_event_that_a_reorganisation_puts_into_a_block_already_read_is_not_missed(rpc, owner, contract):
    mine(rpc, 3)
    watch = Watch(Contract(rpc, contract.address))
    rpc.call("anvil_rollback", 3)
    contract.send(owner, "fund", value_wei=1)
    mine(rpc, 5)
    watch.wait(60)
    assert watch.history.pool_wei == POOL_WEI + 1


def test_a_race_lost_to_an_unconfirmed_transaction_is_no_error(rpc, owner, contract, background):
    mine(rpc, 2)
    careful = Contract(rpc, contract.address, confirmations=2)
    watch, lost = Watch(careful), []
    with pytest.raises(Refused, match="NotOwner"), watch.racing():
        careful.send(Wallet(rpc, rich_key(rpc)), "start")

    def close_too():
        with watch.racing():
            try:
                careful.send(owner, "close", "second")
            except Refused as error:
                lost.append(error)
                raise

    contract.send(owner, "close", "first")
    closing = background(close_too)
    until(lambda: lost)
    assert watch.history.ended is None
    mining(rpc, closing)
    assert watch.history.ended == "first"


def test_ganache_takes_transactions_and_names_the_contracts_errors(tmp_path, background):
    with ganache(tmp_path) as rpc:
        key, stranger = rich_key(rpc, "evm_setAccountBalance"), Wallet(rpc, rich_key(rpc, "evm_setAccountBalance"))
        contract = deploy(rpc, Wallet(rpc, key))
        watch = Watch(contract)
        for sending in [background(contract.send, Wallet(rpc, key), "fund", value_wei=1) for _ in range(3)]:
            sending.result()
        watch.wait(0)
        assert watch.history.pool_wei == contract.snapshot()[1] == POOL_WEI + 3
        for gas in None, 100_000:
            with pytest.raises(Refused, match="NotOwner"):
                contract.send(stranger, "start", gas=gas)
        with pytest.raises(NoFunds):
            Wallet(rpc, new_key()).transfer(nobody(), 1)


# Whole federations


def federation(folder, rpc, rounds, confirmations):
    options = ("--rpc", rpc.url, "--confirmations", confirmations, "--start-with", 2)
    return Deployment(folder, *options, "--set", f"training.rounds={rounds}")


def finish(deployment, rounds):
    assert deployment.wait(lambda status: status["phase"] == "ended")["finalized"] == rounds
    assert [deployment.nodes[name].wait(60) for name in ("peer-1", "peer-2")] == [0, 0]
    audit = deployment("owner", "audit")
    assert (audit["ok"], audit["rounds"], audit["updates"]) == (True, rounds, 2 * rounds)


def test_a_federation_on_ganache(tmp_path):
    with ganache(tmp_path) as rpc, federation(tmp_path, rpc, rounds=2, confirmations=0) as deployment:
        rpc.call("evm_setAccountBalance", deployment.owner_address, hex(10**6 * WEI))
        deployment.populate(2)
        finish(deployment, rounds=2)


def test_a_federation_outlasts_a_reorganisation_and_stops_at_a_rewritten_round(tmp_path):
    with anvil(tmp_path, "--block-time", "0.2") as rpc, federation(tmp_path, rpc, 3, confirmations=2) as deployment:
        rpc.call("anvil_setBalance", deployment.owner_address, hex(10**6 * WEI))
        deployment.populate(1)
        deployment.wait(lambda status: status["phase"] == "setup" and Member(tmp_path / "peer-1").welcome().contract)
        peer = Member(tmp_path / "peer-1", rpc=rpc.url)
        newest = Contract(rpc, peer.contract().address)

        def updates_of_round_2():
            return sum(len(each.submissions) for each in newest.history().rounds[1:])

        # The test makes the blocks for a while, so that it cannot miss the moment.
        rpc.call("evm_setIntervalMining", 0)
        deployment.add("peer-2", "peer", "--shard", "2/4")
        until(lambda: time.sleep(0.2) or mine(rpc) or updates_of_round_2(), timeout_s=180)
        rpc.call("anvil_reorg", 2, [])
        assert updates_of_round_2() == 0
        second_round = newest.history().position[0]
        rpc.call("anvil_setIntervalMining", 1)
        finish(deployment, rounds=3)
        for name in "owner", "agg-1":  # A replica that was not needed for the quorum may be a poll behind.
            until(lambda name=name: Member(tmp_path / name).load("seen.json", Seen).round == 3)

        rpc.call("anvil_reorg", rpc.number("eth_blockNumber") - second_round, [])
        for name in "owner", "agg-1":
            assert deployment.nodes[name].wait(90) == 1
            assert "history was rewritten: this member saw round 3 finalized" in deployment.log(name)
        with pytest.raises(Rewritten, match="the chain now has only"):
            peer.history(peer.contract())
