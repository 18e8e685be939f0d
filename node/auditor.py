"""The auditor: replays every round from the chain and IPFS, and checks signatures, models, scores and money."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby, islice

from ..common.errors import FedledgerError
from ..learning.agreement import Mismatch
from ..ledger import abi
from ..ledger.contract import Contract
from ..ledger.history import History, Round
from ..ledger.results import Result
from ..ledger.rpc import ChainDown, Refused
from ..storage.blobs import Blobs, Missing, StorageDown
from .documents import NOT_HELD, SLASHED, Report, read
from .federation import Federation
from .retention import UPDATES
from .settler import GLANCE_S, Settler


@dataclass(frozen=True)
class Audit:
    ok: bool
    rounds: int
    """How many rounds were found right."""
    not_recomputed: int
    """How many of those had lost their updates to `round.keep_updates`. Their models and scores are not checked."""
    updates: int
    """How many were recomputed."""
    failed_round: int | None
    mismatch: str | None
    notes: list[str]
    """What is odd, and yet proves no fault."""


def audit(
    contract: Contract, blobs: Blobs, reader_key: str, show: Callable[[int, int, int], object] = lambda *_: None
) -> Audit:
    """Stops at the first mismatch. `show` is told how many rounds are done, of how many, and how many updates.

    Each round is checked as its events are read, and then forgotten.
    """
    first, last = contract.first_block, contract.logs.confirmed()
    check_chain, events = contract.logs.anchor(last), contract.logs.stream(first, last)
    history, total = contract.history(lambda: islice(events, 1)), _count_finalized(contract, last)
    books, notes, skipped, done, updates, number, mismatch = Books(history), [], [], 0, 0, None, None
    show(done, total, updates)
    try:
        federation = Federation(contract, blobs, history)
        settler = Settler(federation, reader_key)
        for event in events:
            history.apply(event)
            if len(history.finalized) == done:
                continue
            finalized = history.finalized[done]
            number, result = finalized.number, finalized.result
            assert result is not None
            _check_quorum(federation, finalized, result)
            if report := _recompute(federation, settler, finalized, result, total):
                notes += (
                    f"round {number}: the update of {line.peer} was left out as {line.verdict}, and can be read now"
                    for line in report.lines
                    if line.verdict == "missing" and settler.findings[line.peer].verdict not in NOT_HELD
                )
            books.check_round(finalized)
            settler.follow(number)
            history.forget(number)
            skipped += [] if report else [number]
            done, updates, number = number, updates + len(report.lines if report else ()), None
            show(done, total, updates)
        books.check_balance(contract.snapshot(history)[1])
    except (StorageDown, ChainDown, Refused):
        raise
    except FedledgerError as error:
        mismatch = f"round {number}: {error}" if number else str(error)
    check_chain()
    if skipped:
        notes.append(
            f"round.keep_updates let the updates of {_spans(skipped)} be deleted. There the signatures, the reports' "
            "lists and the money are checked, but not the models and scores"
        )
    return Audit(mismatch is None, done, len(skipped), updates, number, mismatch, notes)


def _count_finalized(contract: Contract, last_block: int) -> int:
    opened = deque(contract.logs.stream(contract.first_block, last_block, [abi.topic("RoundOpened")]), maxlen=1)
    since = contract.logs.between(opened[0].position[0], last_block, [abi.topic("Finalized")]) if opened else []
    return max((event.values["round"] for event in since), default=0)


def _recompute(federation: Federation, settler: Settler, finalized: Round, result: Result, total: int) -> Report | None:
    """None if updates are gone that the plan lets go. Then the report is checked against the chain alone."""
    contract, keep = federation.contract, federation.plan.round.keep_updates
    if keep is None:
        return settler.verify(finalized, result, finalized=True)
    report = read(federation.blobs, result.report, Report)
    held = [line for line in report.lines if line.verdict in UPDATES]
    if finalized.number > total - keep or not (held and _is_gone(federation.blobs, held[0].update)):
        try:
            return settler.verify(finalized, result, finalized=True)
        except Mismatch:  # A sweep may have been cut short, or the federation may have gone on and swept meanwhile.
            expired = finalized.number <= _count_finalized(contract, contract.logs.confirmed()) - keep
            if not (expired and any(_is_gone(federation.blobs, line.update) for line in held)):
                raise
    if sorted((line.peer, line.update) for line in report.lines) != sorted(finalized.submissions.items()):
        raise Mismatch("the report does not list the submissions that are on the chain")
    if (report.round, report.base, report.model) != (finalized.number, finalized.base, result.model):
        raise Mismatch("the report names another round or model than the chain does")
    slashed = {peer for peer, slash in result.penalties if slash}
    if slashed != {line.peer for line in report.lines if line.verdict in SLASHED}:
        raise Mismatch("the stakes that were slashed are not those that the report's verdicts call for")
    federation.weights(result.model)
    return None


def _is_gone(blobs: Blobs, cid: str) -> bool:
    try:
        blobs.block(cid, GLANCE_S)
    except Missing:
        return True
    return False


def _spans(numbers: list[int]) -> str:
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    listed = ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rounds {listed}" if len(numbers) > 1 else f"round {listed}"


def _check_quorum(federation: Federation, finalized: Round, result: Result) -> None:
    signers = {federation.contract.domain.signer(result, signature) for signature in finalized.signatures}
    if (count := len(signers & set(finalized.aggregators))) < federation.history.quorum:
        raise Mismatch(f"{count} aggregators signed the result, and it takes {federation.history.quorum}")


class Books:
    """The contract's arithmetic, done a second time, since an address alone does not prove what code runs there."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._pool_wei = 0

    def check_round(self, finalized: Round) -> None:
        terms = self._history.terms
        self._pool_wei += finalized.funded_wei + (self._history.first_pool_wei if finalized.number == 1 else 0)
        due = {peer: terms.due_wei(rise) for peer, rise in finalized.rises.items()}
        if (total := sum(due.values())) > self._pool_wei:
            due = {peer: amount * self._pool_wei // total for peer, amount in due.items()}
        for peer, amount in due.items():
            if finalized.paid_wei[peer] != amount:
                raise Mismatch(f"{peer} was paid {finalized.paid_wei[peer]} wei, and its score earns {amount}")
        for peer, slash in finalized.penalties.items():
            if finalized.burned_wei[peer] != (amount := terms.stake_wei if slash else 0):
                raise Mismatch(f"{peer} lost {finalized.burned_wei[peer]} wei of stake, and should have lost {amount}")
        self._pool_wei -= sum(due.values())

    def check_balance(self, balance_wei: int) -> None:
        history, members = self._history, self._history.members.values()
        if history.ended is not None and history.pool_wei:
            raise Mismatch(f"the owner's refund differs by {history.pool_wei} wei from what was left in the pool")
        unclaimed = sum(member.earned_wei for member in members) + history.refund_wei - history.withdrawn_wei
        owed = history.pool_wei + sum(member.stake_wei for member in members) + unclaimed
        if balance_wei < owed:  # Anyone can force money on a contract, so a surplus proves nothing.
            raise Mismatch(f"the contract holds {balance_wei} wei, and pool, stakes and unclaimed pay are {owed}")
