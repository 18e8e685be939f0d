"""Questions to the ledger. The chain alone gives scores, pay and slashes. IPFS adds reasons and metrics."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property

from ..common.errors import BadInput
from ..ledger.contract import Contract
from ..ledger.history import Member, Round
from ..ledger.outline import Outline
from ..ledger.results import HALVING
from ..ledger.rpc import Rpc
from ..plan import WEI, Plan
from ..storage.blobs import Blobs
from .documents import Charter, Report, read
from .reasons import Reasons

FETCHERS = 4
FETCHED_AHEAD = 32


@dataclass(frozen=True)
class PeerSummary:
    """Scores are in halvings of the loss, and money is in ether unless its name says wei."""

    name: str
    address: str
    status: str
    records: int
    score: float
    earned: float
    slashed: float
    epsilon: float | None
    """What the peer last said that it had spent, or None if it trains without privacy."""
    earned_wei: int
    slashed_wei: int


@dataclass(frozen=True)
class RoundSummary:
    """Loss and metrics are on the validation set. They, `progress` and `upload_bytes` are None without IPFS."""

    round: int
    updates: int
    loss: float | None
    accuracy: float | None
    """None for regression."""
    metrics: dict[str, float] | None
    progress: float | None
    paid: float
    gas: int
    upload_bytes: int | None
    model: str
    report: str


@dataclass(frozen=True)
class Entry:
    """One peer in one round. `verdict`, `evidence` and `weight` are None without IPFS, or if it sent nothing."""

    round: int
    name: str
    address: str
    update: str | None
    verdict: str | None
    evidence: float | None
    weight: float | None
    score: float
    paid: float
    slashed: float
    reason: str


@dataclass(frozen=True)
class PeerDetail(PeerSummary):
    rounds: list[Entry]


@dataclass(frozen=True)
class RoundDetail(RoundSummary):
    transaction: str
    signers: list[str]
    signer_names: list[str]
    epsilon: float | None
    """The most that a peer had stated by then, or None if any trained without privacy."""
    peers: list[Entry]


class Ledger:
    """A federation's books as they stood when this was made."""

    def __init__(self, contract: Contract, blobs: Blobs | None = None, outline: Outline | None = None) -> None:
        self._contract, self._blobs, self._outline = contract, blobs, outline or Outline(contract)
        self._history = self._outline.history

    def peers(self) -> list[PeerSummary]:
        """Every peer, in the order of admission."""
        self._outline.fill_latest(len(self._history.rounds))
        return [summary_of(member) for member in self._history.members.values()]

    def rounds(self) -> list[RoundSummary]:
        """Every finalized round."""
        rounds = self._history.finalized
        self._outline.fill(1, len(rounds))
        return list(map(_round, rounds, self._reports(rounds), self._contract.gas(rounds)))

    def peer(self, who: str) -> PeerDetail:
        """One peer, by its name, its address or the start of that, and why it was paid what it was in each round."""
        member = self._find(who)
        self._outline.fill(1, len(self._history.rounds), [member.address])
        reports = self._reports([each for each in self._history.finalized if member.address in each.submissions])
        entries = [
            self._entries(each, next(reports) if member.address in each.submissions else None, [member])[0]
            for each in self._history.finalized
        ]
        return PeerDetail(**vars(summary_of(member)), rounds=entries)

    def round(self, number: int) -> RoundDetail:
        """One finalized round, with who signed it and what each peer that submitted got."""
        if not 1 <= number <= (count := len(self._history.finalized)):
            raise BadInput(f"there is no finalized round {number}. " + (f"Use 1 to {count}." if count else "None is."))
        self._outline.fill_latest(number)
        finalized = self._history.finalized[number - 1]
        report, result = next(self._reports([finalized])), finalized.result
        assert result is not None
        members = [member for member in self._history.members.values() if member.address in finalized.submissions]
        signers = [str(self._contract.domain.signer(result, signature)) for signature in finalized.signatures]
        return RoundDetail(
            **vars(_round(finalized, report, *self._contract.gas([finalized]))),
            transaction=finalized.finalized_by,
            signers=signers,
            signer_names=[self._history.name(signer) for signer in signers],
            epsilon=self._history.epsilon(number),
            peers=self._entries(finalized, report, members),
        )

    @cached_property
    def _plan(self) -> Plan | None:
        return read(self._blobs, self._history.charter, Charter).plan if self._blobs else None

    def _reports(self, rounds: Sequence[Round]) -> Iterator[Report | None]:
        """Fetched side by side, a few at a time."""

        def report(finalized: Round) -> Report | None:
            return read(self._blobs, finalized.result.report, Report) if self._blobs and finalized.result else None

        for start in range(0, len(rounds), FETCHED_AHEAD):
            with ThreadPoolExecutor(FETCHERS) as pool:
                reports = pool.map(report, rounds[start : start + FETCHED_AHEAD])
            yield from reports

    def _find(self, who: str) -> Member:
        members, wanted = self._history.members.values(), who.strip().lower()
        found = [m for m in members if wanted.startswith("0x") and m.address.lower().startswith(wanted)]
        found = found or [m for m in members if m.name.lower() == wanted]
        if len(found) == 1:
            return found[0]
        if found:
            raise BadInput(f"{who!r} fits {len(found)} peers. Give the whole address.")
        close = get_close_matches(wanted, [member.name for member in members], n=1)
        hint = f"Did you mean {close[0]!r}?" if close else "`fedledger ledger peers` lists them."
        raise BadInput(f"there is no peer {who!r}. {hint}")

    def _entries(self, finalized: Round, report: Report | None, members: Sequence[Member]) -> list[Entry]:
        lines, entries = {line.peer: line for line in report.lines} if report else {}, []
        reasons = Reasons(self._history, finalized, report, self._plan)
        for member in members:
            line = lines.get(peer := member.address)
            entries.append(
                Entry(
                    round=finalized.number,
                    name=member.name,
                    address=peer,
                    update=finalized.submissions.get(peer),
                    verdict=line.verdict if line else None,
                    evidence=line.evidence if line else None,
                    weight=line.weight if line else None,
                    score=finalized.scores.get(peer, 0) / HALVING,
                    paid=finalized.paid_wei.get(peer, 0) / WEI,
                    slashed=finalized.burned_wei.get(peer, 0) / WEI,
                    reason=reasons.of(peer, line),
                )
            )
        return entries


def connect(rpc: str, contract: str, ipfs: str | None = None) -> Ledger:
    """The ledger of the contract at an address, from a chain's JSON-RPC URL and optionally Kubo's API."""
    return Ledger(Contract(Rpc(rpc), contract), Blobs(ipfs) if ipfs else None)


def summary_of(member: Member) -> PeerSummary:
    return PeerSummary(
        name=member.name,
        address=member.address,
        status=member.status,
        records=member.records,
        score=member.score / HALVING,
        earned=member.earned_wei / WEI,
        slashed=member.slashed_wei / WEI,
        epsilon=member.epsilon,
        earned_wei=member.earned_wei,
        slashed_wei=member.slashed_wei,
    )


def _round(finalized: Round, report: Report | None, gas: int) -> RoundSummary:
    assert finalized.result is not None
    return RoundSummary(
        round=finalized.number,
        updates=len(finalized.submissions),
        loss=report.loss if report else None,
        accuracy=report.metrics.get("accuracy") if report else None,
        metrics=report.metrics if report else None,
        progress=report.progress if report else None,
        paid=sum(finalized.paid_wei.values()) / WEI,
        gas=gas,
        upload_bytes=sum(line.size_bytes for line in report.lines) if report else None,
        model=finalized.result.model,
        report=finalized.result.report,
    )
