"""Sets up a local federation as its owner. Each step is skipped if an earlier start has done it."""

import secrets
from collections.abc import Callable

from ..learning.population import seats
from ..learning.tasks import Task
from ..ledger.contract import Contract
from ..ledger.rpc import Rpc
from ..ledger.wallet import Wallet, address_of, new_key
from ..node.founder import prepare
from ..node.owner import create, fill_pool
from ..plan import WEI, LocalPlan
from ..storage import sealing
from ..storage.blobs import Blobs
from .home import Home, Keys
from .services import Services

GAS_MONEY_WEI = 1000 * WEI


def found(home: Home, plan: LocalPlan, task: Task, services: Services) -> tuple[Contract, Wallet]:
    """The contract, with every peer admitted, and the owner's wallet."""
    count, rpc = len(plan.local.cast), Rpc(services.rpc)
    if (address := home.manifest.contract) is None:
        home.save(
            Keys(
                owner=new_key(),
                reader=sealing.new_key(),
                raft=secrets.token_hex(32),
                aggregators=[new_key() for _ in range(plan.local.replicas)],
                peers=[new_key() for _ in range(count)],
            )
        )
    keys = home.keys
    if address is None:
        everyone = map(address_of, (keys.owner, *keys.aggregators, *keys.peers))
        services.chain.fund(list(everyone), GAS_MONEY_WEI + plan.pay.pool_wei + plan.pay.stake_wei)
    return establish(plan, task, keys, rpc, Blobs(services.ipfs), address, lambda new: home.note(contract=new))


def establish(
    plan: LocalPlan,
    task: Task,
    keys: Keys,
    rpc: Rpc,
    blobs: Blobs,
    address: str | None = None,
    on_deployed: Callable[[str], object] = lambda _: None,
) -> tuple[Contract, Wallet]:
    """The same for accounts that have their funds. Without an `address`, a contract is deployed."""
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
