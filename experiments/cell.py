"""One federation in one thread: the product's peers, settler and contract, without Raft and IPFS."""

import hashlib
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

from ..learning.behaviours.backdoor import success
from ..ledger import abi
from ..ledger.history import Round
from ..ledger.results import HALVING
from ..ledger.wallet import Wallet, address_of
from ..network.founding import GAS_MONEY_WEI, establish
from ..network.home import Keys
from ..node.documents import Line, Report, read
from ..node.federation import Federation
from ..node.peer import Peer, local_peers
from ..node.queries import summary_of
from ..node.settler import Settler
from ..plan import WEI, LocalPlan
from ..storage import sealing
from ..storage.memory import MemoryBlobs
from .chain import Chain, empty_chain
from .inputs import Material, confirm, software

Row = dict[str, Any]

AGE_READER_BYTES = 119  # A sealed file's first lines, which name the format and the one reader.


def play(plan: LocalPlan, held: Any, inputs: Row) -> Row:
    """The rows that one run adds to each table."""
    started, material = time.process_time(), Material(plan, held)
    confirm(inputs["software"] + inputs["data"], software() + material.digest())
    with empty_chain() as chain:
        tables = _Cell(material, chain).play()
    tables["runs"][0]["cpu_s"] = round(time.process_time() - started, 2)
    return tables


def seeded_keys(plan: LocalPlan) -> Keys:
    """Anyone can work these out. They are seeded because updates are summed in the order of addresses."""

    def keys(role: str, count: int) -> list[str]:
        return ["0x" + hashlib.sha256(f"{plan.local.seed} {role} {i}".encode()).hexdigest() for i in range(count)]

    aggregators, peers = keys("aggregator", plan.local.replicas), keys("peer", len(plan.local.cast))
    return Keys(owner=keys("owner", 1)[0], reader=sealing.new_key(), raft="", aggregators=aggregators, peers=peers)


def _unpadded_size(sealed: bytes) -> int:
    """Sealing follows those lines with about 100 bytes of random length, and runs would not repeat."""
    return AGE_READER_BYTES + len(sealed) - sealed.index(b"\n--- ")


class _Cell:
    def __init__(self, material: Material, chain: Chain) -> None:
        self._material, self._chain, self._blobs = material, chain, MemoryBlobs()
        plan, task, keys = material.plan, material.task, seeded_keys(material.plan)
        for key in keys.owner, *keys.peers:
            chain.call("anvil_setBalance", address_of(key), hex(GAS_MONEY_WEI + plan.pay.pool_wei + plan.pay.stake_wei))
        self._contract, self._owner = establish(plan, task, keys, chain, self._blobs)
        self._history = self._contract.history()
        self._federation = Federation(self._contract, self._blobs, self._history)
        self._settler = Settler(self._federation, keys.reader)
        self._signers = {address_of(key): key for key in keys.aggregators[: self._history.quorum]}
        self._keys = dict(enumerate(keys.peers))
        self._peers = local_peers(self._federation, plan, task, self._keys, lambda *_: None, seed=plan.local.seed)
        self._gas: dict[int, Counter[str]] = {}
        """By round and sender. Joining counts towards the first round, and withdrawing towards the last."""
        self._reports: list[Report] = []
        self._uploads: Counter[int] = Counter()
        self._downloads: Counter[int] = Counter()
        """By round: the model, for each peer that sent an update and did not hold it. Here they share one copy."""
        self._holds: dict[str, str] = {}
        chain.receipts.clear()

    def play(self) -> Row:
        self._let_peers_act()
        self._send("start")
        while current := self._history.current:
            self._let_peers_act()
            if not current.closed:
                self._pass_deadline(current)
            if self._history.ended is None:
                self._settle(current)
        for peer, key in zip(self._peers, self._keys.values(), strict=True):
            if (member := self._history.members[peer.address]).stake_wei or member.earned_wei:
                self._contract.send(Wallet(self._chain, key), "withdraw", gas=100_000)
        self._catch_up()
        return self._tables()

    def _let_peers_act(self) -> None:
        for peer in self._peers:
            while peer.step():
                self._catch_up()

    def _pass_deadline(self, current: Round) -> None:
        terms = self._history.terms
        self._chain.call("evm_increaseTime", terms.deadline_s + 1)
        if current.answers >= terms.min_peers:
            self._send("closeRound", current.number)
        else:
            self._send("close", f"too few peers: {current.answers} answered in round {current.number}")

    def _settle(self, current: Round) -> None:
        result = self._settler.propose(current)
        signatures = {signer: self._contract.domain.sign(result, key) for signer, key in self._signers.items()}
        self._contract.finalize(self._owner, result, signatures)
        self._catch_up()
        self._settler.follow(current.number)
        self._reports.append(read(self._blobs, result.report, Report))
        self._count_traffic(current)
        self._blobs.forget(*current.submissions.values())

    def _count_traffic(self, current: Round) -> None:
        fetch = partial(self._blobs.get, max_bytes=self._federation.network.max_file_bytes)
        self._uploads[current.number] = sum(_unpadded_size(fetch(cid)) for cid in current.submissions.values())
        size = len(fetch(current.base))
        self._downloads[current.number] = size * sum(self._holds.get(p) != current.base for p in current.submissions)
        self._holds |= dict.fromkeys(current.submissions, current.base)

    def _send(self, function: str, *arguments: Any) -> None:
        self._contract.send(self._owner, function, *arguments, gas=200_000)
        self._catch_up()

    def _catch_up(self) -> None:
        for receipt in self._chain.receipts:
            gas = self._gas.setdefault(max(1, len(self._history.rounds)), Counter())
            gas[abi.checksummed(receipt["from"])] += int(receipt["gasUsed"], 16)
            for log in receipt["logs"]:
                self._history.apply(abi.event(log))
        self._chain.receipts.clear()

    def _tables(self) -> Row:
        material, history = self._material, self._history
        weights = self._federation.weights(history.model(len(history.finalized)))
        run = {
            "rounds": len(history.finalized),
            "stopped": history.ended,
            "paid": sum(member.earned_wei for member in history.members.values()) / WEI,
            **{f"test_{name}": value for name, value in material.measure(weights).items()},
        }
        if "backdoor" in material.plan.local.cast:
            run["backdoor"] = success(material.network, weights, material.test)
        lines = [{line.peer: line for line in report.lines} for report in self._reports]
        entries = [list(self._entries(peer, lines)) for peer in self._peers]
        rounds = list(map(self._round, history.finalized, self._reports))
        run |= {name: sum(each[name] for each in rounds) for name in ("upload_bytes", "download_bytes")}
        return {
            "runs": [run],
            "rounds": rounds,
            "peers": list(map(self._peer, self._peers, entries)),
            "peer_rounds": [entry for own in entries for entry in own],
        }

    def _round(self, finalized: Round, report: Report) -> Row:
        return {
            "round": finalized.number,
            "updates": len(finalized.submissions),
            "loss": report.loss,
            **report.metrics,
            "progress": report.progress,
            "paid": sum(finalized.paid_wei.values()) / WEI,
            "gas": self._gas[finalized.number].total(),
            "upload_bytes": self._uploads[finalized.number],
            "download_bytes": self._downloads[finalized.number],
        }

    def _peer(self, peer: Peer, entries: list[Row]) -> Row:
        player, summary = peer.player, summary_of(self._history.members[peer.address])
        return {
            **{name: value for name, value in vars(summary).items() if not name.endswith("_wei")},
            "behaviour": player.seat.behaviour,
            "kind": player.behaviour.kind,
            "policy": player.seat.policy,
            "stake": float(self._material.plan.pay.stake),
            "updates": sum(entry["verdict"] is not None for entry in entries),
            **{name: sum(entry[name] for entry in entries) for name in ("gas", "cost", "profit")},
        }

    def _entries(self, peer: Peer, reported: list[dict[str, Line]]) -> Iterator[Row]:
        """Also for a last round that never closed, in which it may have paid for gas."""
        address, player, plan = peer.address, peer.player, self._material.plan
        past = {each.round: each for each in peer.past()}
        for each, lines in zip(self._history.rounds, [*reported, {}], strict=False):
            line, own, gas = lines.get(address), past.get(each.number), self._gas[each.number][address]
            pay, slashed = each.paid_wei.get(address, 0) / WEI, each.burned_wei.get(address, 0) / WEI
            cost = own.cost if own else 0.0
            yield {
                "round": each.number,
                "name": self._history.name(address),
                "behaviour": player.seat.behaviour,
                "status": each.away.get(address, "active"),
                "verdict": line and line.verdict,
                "poisoned": player.behaviour.poisons(each.number, plan.training.rounds),
                "records": line and line.records,
                "bid": line and line.bid,
                "evidence": line and line.evidence,
                "weight": line and line.weight,
                "score": each.scores.get(address, 0) / HALVING,
                "pay": pay,
                "slashed": slashed,
                "gas": gas,
                "cost": cost,
                "profit": pay - slashed - cost - gas * plan.local.gas_price_gwei / 1e9,
            }
