"""Sets up a local federation as its owner. Each step is skipped if an earlier start has done it."""

import secrets

import torch

from ..learning.population import seats
from ..learning.tasks import Task
from ..ledger.contract import Contract
from ..ledger.rpc import Rpc
from ..ledger.wallet import Wallet, address_of, new_key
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
    owner, peers = Wallet(rpc, keys.owner), [address_of(key) for key in keys.peers]
    if address is None:
        aggregators = [address_of(key) for key in keys.aggregators]
        funds_wei = GAS_MONEY_WEI + plan.pay.pool_wei + plan.pay.stake_wei
        services.chain.fund([owner.address, *aggregators, *peers], funds_wei)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(plan.local.seed)
            model = task.model()
        reader, blobs = sealing.recipient_of(keys.reader), Blobs(services.ipfs)
        address = create(plan.published, model, task.validation(), aggregators, reader, owner, rpc, blobs).address
        home.note(contract=address)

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
