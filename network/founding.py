"""Sets up a local federation as its owner. Each step is skipped if an earlier start has done it."""

import secrets
from collections.abc import Callable
from typing import TYPE_CHECKING

from ..ledger.contract import Contract
from ..ledger.local import LocalChain
from ..ledger.rpc import Rpc
from ..ledger.wallet import Wallet, address_of, new_key
from ..plan import WEI, LocalPlan
from ..storage import sealing
from ..storage.blobs import Blobs
from .home import Home, Keys

if TYPE_CHECKING:
    from ..learning.tasks import Task

GAS_MONEY_WEI = 1000 * WEI


def endow(home: Home, plan: LocalPlan, chain: LocalChain) -> None:
    """Make every member's key, and fund it. That takes no torch, so it is done while torch loads."""
    if home.manifest.contract is None:
        keys = Keys(
            owner=new_key(),
            reader=sealing.new_key(),
            raft=secrets.token_hex(32),
            aggregators=[new_key() for _ in range(plan.local.replicas)],
            peers=[new_key() for _ in plan.local.cast],
        )
        home.save(keys)
        everyone = map(address_of, (keys.owner, *keys.aggregators, *keys.peers))
        chain.fund(list(everyone), GAS_MONEY_WEI + plan.pay.pool_wei + plan.pay.stake_wei)


def found(home: Home, plan: LocalPlan, task: "Task", rpc: str, ipfs: str) -> tuple[Contract, Wallet]:
    """The contract, with every peer admitted, and the owner's wallet."""
    address = home.manifest.contract
    return establish(plan, task, home.keys, Rpc(rpc), Blobs(ipfs), address, lambda new: home.note(contract=new))


def establish(
    plan: LocalPlan,
    task: "Task",
    keys: Keys,
    rpc: Rpc,
    blobs: Blobs,
    address: str | None = None,
    on_deployed: Callable[[str], object] = lambda _: None,
) -> tuple[Contract, Wallet]:
    """The same without a folder. Without an `address`, a contract is deployed."""
    from ..learning.population import seats
    from ..node.founder import prepare
    from ..node.owner import create, fill_pool

    owner, peers = Wallet(rpc, keys.owner), [address_of(key) for key in keys.peers]
    if address is None:
        aggregators, reader = [address_of(key) for key in keys.aggregators], sealing.recipient_of(keys.reader)
        on_deployed(address := create(prepare(plan, task), aggregators, reader, owner, rpc, blobs).address)
    contract = Contract(rpc, address)
    history = contract.history()
    fill_pool(contract, history, plan, owner)
    for number, address in enumerate(history.aggregators, 1):
        if address not in history.names:
            contract.send(owner, "setName", address, f"aggregator-{number}", gas=100_000)
    everyone = enumerate(zip(peers, seats(plan.local, task), strict=True), 1)
    contract.admit(
        owner, [(peer, seat.size, f"peer-{i}") for i, (peer, seat) in everyone if peer not in history.members]
    )
    return contract, owner
