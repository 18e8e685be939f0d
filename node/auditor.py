"""The auditor: replays every round from the chain and IPFS, and checks signatures, models, scores and money."""

from collections.abc import Callable
from dataclasses import dataclass

from ..common.errors import FedledgerError
from ..learning.agreement import Mismatch
from ..ledger.contract import Contract
from ..ledger.history import History, Round
from ..ledger.results import Result
from ..storage.blobs import Blobs, StorageDown
from .documents import NOT_HELD
from .federation import Federation
from .settler import Settler


@dataclass(frozen=True)
class Audit:
    ok: bool
    rounds: int
    """How many rounds were found right."""
    updates: int
    failed_round: int | None
    mismatch: str | None
    notes: list[str]
    """What is odd, and yet proves no fault."""


def audit(
    contract: Contract, blobs: Blobs, reader_key: str, on_round: Callable[[int, int], object] = lambda *_: None
) -> Audit:
    """Stops at the first mismatch. `on_round` is told how many rounds are done, and of how many."""
    history, balance_wei = contract.snapshot()
    books, notes, done, updates, number = Books(history), [], 0, 0, None
    try:
        federation = Federation(contract, blobs, history)
        settler = Settler(federation, reader_key)
        for finalized in history.finalized:
            number, result = finalized.number, finalized.result
            assert result is not None
            _check_quorum(federation, finalized, result)
            report = settler.verify(finalized, result, finalized=True)
            notes += (
                f"round {number}: the update of {line.peer} was left out as {line.verdict}, and can be read now"
                for line in report.lines
                if line.verdict == "missing" and settler.findings[line.peer].verdict not in NOT_HELD
            )
            books.check_round(finalized)
            settler.follow(number)
            done, updates = number, updates + len(report.lines)
            on_round(done, len(history.finalized))
        number = None
        books.check_balance(balance_wei)
    except StorageDown:
        raise
    except FedledgerError as error:
        return Audit(False, done, updates, number, f"round {number}: {error}" if number else str(error), notes)
    return Audit(True, done, updates, None, None, notes)


def _check_quorum(federation: Federation, finalized: Round, result: Result) -> None:
    signers = {federation.contract.domain.signer(result, signature) for signature in finalized.signatures}
    if (count := len(signers & set(finalized.aggregators))) < federation.history.quorum:
        raise Mismatch(f"{count} aggregators signed the result, and it takes {federation.history.quorum}")


class Books:
    """The contract's arithmetic, done a second time, since an address alone does not prove what code runs there."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._pool_wei = history.first_pool_wei

    def check_round(self, finalized: Round) -> None:
        terms = self._history.terms
        self._pool_wei += finalized.funded_wei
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
