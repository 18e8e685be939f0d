"""The owner's node: the gateway, the chain and IPFS behind it, and the transactions that invitations call for."""

import logging
import time
from contextlib import ExitStack, closing, suppress
from decimal import Decimal

from ..ledger.contract import DEPLOYMENT_GAS, Contract
from ..ledger.endpoint import serve
from ..ledger.history import History
from ..ledger.local import local_chain
from ..ledger.rpc import Refused, Rpc
from ..ledger.wallet import NoFunds, Wallet, balance_wei
from ..ledger.watch import Watch
from ..network import programs
from ..node.owner import create, fill_pool
from ..node.retention import Retention, notice
from ..plan import WEI
from ..storage.blobs import Blobs
from ..storage.local import Swarm, local_kubo
from ..storage.sealing import recipient_of
from . import drafts
from .desk import Desk
from .gateway import gateway
from .member import Member, Rewritten
from .messages import Place, Welcome
from .registry import Deployed, Invitation, Registry
from .vigil import BEAT_S, Vigil, beating, persist

log = logging.getLogger(__name__)

TICK_S = 0.25
GAS_A_ROUND = {"peer": 100_000, "aggregator": 1_000_000, "auditor": 0}
FAREWELL_S = 15


class OwnerNode:
    def __init__(self, owner: Member) -> None:
        self._owner, self._plan = owner, owner.identity.plan
        self._registry = Registry(owner)
        self._settings = self._registry.settings
        self._history: History | None = None
        self._said: set[str] = set()
        self._presence: set[str] = set()
        self._probe_at = 0.0

    def run(self) -> None:
        """Serve until stopped."""
        if warning := notice(self._plan):
            log.info("%s", warning)
        persist(self._session)

    def _session(self) -> None:
        with ExitStack() as stack:
            self._history = None
            self._start(stack)
            with suppress(Refused):  # Only a new local chain grants funds.
                self._rpc.call("fedledger_grant", self._owner.address)
            self._wallet = Wallet(self._rpc, self._owner.identity.key)
            while (address := self._registry.contract) is None:
                self._deploy_when_ready()
                self._look_around()
                time.sleep(TICK_S)
            contract = Contract(self._rpc, address, self._settings.confirmations)
            self._check_history(contract)
            self._owner.save("welcome.json", Welcome(contract=address, confirmations=contract.confirmations))
            watch = stack.enter_context(closing(Watch(contract)))
            self._history, vigil = watch.history, Vigil(self._owner, watch.history)
            retention = Retention(self._blobs, watch.history, self._plan, mirror=True)
            stack.enter_context(beating(retention.tick))
            while True:
                try:
                    with watch.racing():
                        self._admit(contract, watch.history)
                except (Refused, NoFunds) as error:  # The gateway must stay up.
                    self._say_once(str(error))
                    time.sleep(2)
                self._look_around()
                watch.wait(TICK_S)
                vigil.tick()
                watch.history.forget(retention.noted - 1)

    def _check_history(self, contract: Contract) -> None:
        try:
            self._owner.history(contract)
        except Rewritten as error:
            log.error("%s The gateway stays for %d s, so that members see it too.", error, FAREWELL_S)
            time.sleep(FAREWELL_S)
            raise

    def _start(self, stack: ExitStack) -> None:
        """The chain and IPFS, unless they are elsewhere, and the gateway before them."""
        path, settings = self._owner.path, self._settings
        listen = "127.0.0.1" if set(settings.hosts) <= {"127.0.0.1", "localhost"} else "0.0.0.0"
        rpc, ipfs, swarm_key = settings.rpc, settings.ipfs, self._registry.vault.swarm
        if rpc is None:
            chain = stack.enter_context(local_chain(programs.anvil(), path / "chain", path / "anvil.log"))
            rpc = stack.enter_context(serve(chain))
        if ipfs is None:
            swarm = Swarm(swarm_key, listen, settings.swarm[1])
            ipfs = stack.enter_context(local_kubo(programs.kubo(), path / "ipfs", path / "kubo.log", swarm))
        self._rpc, self._blobs = Rpc(rpc), Blobs(ipfs)
        place = Place(host=settings.swarm[0], port=settings.swarm[1] - 1, node_id=self._blobs.node_id())
        swarm_key = settings.swarm_key.read_text() if settings.swarm_key else swarm_key
        self._desk = Desk(self._registry, place, swarm_key, lambda: self._history)
        door = gateway(
            host=listen,
            port=settings.port,
            certificate=path / "certificate.pem",
            key=path / "certificate.key",
            rpc=rpc,
            ipfs=ipfs,
            max_file_bytes=drafts.max_file_bytes(path),
            max_uploads=2 * self._plan.training.rounds + 10,
            who=self._desk.who,
            desk=self._desk.answer,
        )
        stack.enter_context(door)
        log.info("the gateway listens on %s:%d", listen, settings.port)

    def _deploy_when_ready(self) -> None:
        aggregators = [claim.address for _, claim in self._registry.joined("aggregator")][: self._settings.replicas]
        if len(aggregators) < self._settings.replicas:
            return self._say_once(f"waiting for aggregators: {len(aggregators)} of {self._settings.replicas} joined")
        if not self._can_pay(self._plan.pay.pool_wei + self._gas_wei(DEPLOYMENT_GAS), "the pool"):
            return None
        reader = recipient_of(self._registry.vault.reader_keys[0])
        parts = drafts.load(self._owner.path, self._plan), aggregators, reader
        contract = create(*parts, self._wallet, self._rpc, self._blobs, self._settings.confirmations)
        self._owner.save("deployed.json", Deployed(contract=contract.address))
        log.info("deployed the contract at %s", contract.address)
        return None

    def _admit(self, contract: Contract, history: History) -> None:
        """Fund and then admit or name one member who has joined, or else start if enough peers have staked."""
        if history.ended is not None or fill_pool(contract, history, self._plan, self._wallet):
            return
        if self._owner.address not in history.names:
            return contract.send(self._wallet, "setName", self._owner.address, self._owner.identity.name)
        for invitation, claim in self._registry.joined():
            if claim.address in history.members or claim.address in history.names:
                continue
            if not self._fund(invitation, claim.address):
                continue
            if invitation.records and claim.records:
                contract.admit(self._wallet, [(claim.address, min(invitation.records, claim.records), invitation.name)])
            else:
                contract.send(self._wallet, "setName", claim.address, invitation.name)
            return log.info("admitted %s as %s", invitation.name, invitation.role)
        staked, wanted = (
            sum(member.status == "active" for member in history.members.values()),
            self._settings.start_with,
        )
        if not history.rounds and wanted and staked >= max(wanted, history.terms.min_peers):
            contract.send(self._wallet, "start")

    def _fund(self, invitation: Invitation, address: str) -> bool:
        """Once: a member who has sent a transaction has had its funds."""
        funds = invitation.funds
        if funds is None:
            gas_wei = self._gas_wei(GAS_A_ROUND[invitation.role] * (self._plan.training.rounds + 10))
            funds = Decimal(gas_wei) / WEI + (self._plan.pay.stake if invitation.role == "peer" else 0)
        due_wei = int(funds * WEI) - balance_wei(self._rpc, address)
        if due_wei > 0 and not int(self._rpc.call("eth_getTransactionCount", address, "latest"), 16):
            if not self._can_pay(due_wei + self._gas_wei(500_000), f"the funds of {invitation.name}"):
                return False
            try:
                self._wallet.transfer(address, due_wei, self._settings.confirmations)
            except Refused as refusal:  # An address can have code that takes no money. The others must not wait.
                self._say_once(f"{invitation.name} cannot be funded: {refusal}")
        return True

    def _gas_wei(self, gas: int) -> int:
        return 4 * gas * int(self._rpc.call("eth_gasPrice"), 16)

    def _can_pay(self, amount_wei: int, what: str) -> bool:
        if short := balance_wei(self._rpc, self._owner.address) < amount_wei:
            self._say_once(f"waiting for funds: {self._owner.address} needs about {amount_wei / WEI:.2g} for {what}")
        return not short

    def _look_around(self) -> None:
        """Show that this node is alive, and log who has come, gone or taken the lead."""
        if time.monotonic() >= self._probe_at:
            self._blobs.node_id()  # Raises if Kubo has died, which starts it again.
            (self._owner.path / "alive").touch()
            self._probe_at = time.monotonic() + BEAT_S
        members = self._desk.directory().members[1:]
        presence = {f"{m.name} is up" for m in members if m.up} | {f"{m.name} leads" for m in members if m.leading}
        gone = {f"{m.name} is down" for m in members if not m.up and f"{m.name} is up" in self._presence}
        for news in sorted(gone | presence - self._presence):
            log.info("%s", news)
        self._presence = presence

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.info("%s", message)
