"""A federation on a real chain and IPFS node, whose every step the test takes by hand."""

from functools import partial
from uuid import uuid4

import torch

from fedledger.learning.split import deal
from fedledger.learning.tasks import load_task
from fedledger.learning.training import descend, plain_gradients
from fedledger.ledger.wallet import Wallet, address_of
from fedledger.network.endpoints import Endpoints
from fedledger.network.founding import endow, found
from fedledger.network.home import Home
from fedledger.node.auditor import audit
from fedledger.node.federation import Federation
from fedledger.node.queries import Ledger
from fedledger.node.settler import Settler
from fedledger.node.updates import header_for, pack
from fedledger.planfile import load_plan
from fedledger.storage.blobs import Blobs


class World:
    def __init__(self, stack, folder, *overrides, start=True):
        self.plan = plan = load_plan(None, ["local.behaviours={}", "privacy.mode=off", *overrides])
        self.home, self.blobs, task = Home(folder / uuid4().hex), Blobs(stack.ipfs), load_task(plan, 0)
        with self.home.claim(plan):
            endow(self.home, plan, stack.chain)
            self.contract, self.owner = found(self.home, plan, task, stack.rpc, stack.ipfs)
        self.endpoints = Endpoints(stack.rpc, stack.ipfs, self.contract.address)
        self.keys = self.home.keys
        self.peers = [Wallet(self.contract.rpc, key) for key in self.keys.peers]
        self.records = [task.train(rows) for rows in deal(task.labels(), len(self.peers), None, 0)]
        self.federation = Federation(self.contract, self.blobs, self.contract.history())
        if start:
            for peer in self.peers:
                self.contract.join(peer, self.history.terms.stake_wei)
            self.contract.send(self.owner, "start")

    @property
    def history(self):
        self.contract.refresh(self.federation.history)
        return self.federation.history

    @property
    def current(self):
        return self.history.current

    def change(self, index):
        network, base = self.federation.network, self.federation.weights(self.current.base)
        torch.manual_seed(index + 100 * self.current.number)
        return descend(network, base, plain_gradients(network.module, self.records[index], 64), 10, 0.2)

    def update(self, index, change=None, **header):
        honest = header_for(self.federation, self.current, self.peers[index].address, len(self.records[index].y))
        change = self.change(index) if change is None else change
        return pack(self.federation, self.current, honest.model_copy(update=header), change)

    def submit(self, index, data=None):
        """Submit a file, a CID, or by default an honest update."""
        cid = data if isinstance(data, str) else self.blobs.add(self.update(index) if data is None else data)
        self.contract.submit(self.peers[index], self.current.number, cid, 1.0)
        return cid

    def submit_rest(self):
        awaited = {member.address for member in self.history.awaited}
        for index, peer in enumerate(self.peers):
            if peer.address in awaited:
                self.submit(index)

    def settler(self):
        settler = Settler(self.federation, self.keys.reader)
        settler.follow(len(self.history.finalized))
        return settler

    def finalize(self, result):
        sign = partial(self.contract.domain.sign, result)
        self.contract.finalize(self.owner, result, {address_of(key): sign(key) for key in self.keys.aggregators[:2]})

    def finish_round(self):
        """Honest updates from whoever is still awaited, a proposal, a fresh follower's check, and `finalize`."""
        self.submit_rest()
        result = self.settler().propose(self.current)
        report = self.settler().verify(self.current, result)
        self.finalize(result)
        return {line.peer: line for line in report.lines}

    def ledger(self, ipfs=True):
        return Ledger(self.contract, self.blobs if ipfs else None)

    def audit(self):
        return audit(self.contract, self.blobs, self.keys.reader)
