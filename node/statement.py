"""A member's statement: every movement of its money, to settle by where the chain's currency is a unit of account."""

from dataclasses import dataclass

from ..ledger.history import History
from ..plan import WEI


@dataclass(frozen=True)
class Item:
    round: int
    name: str
    address: str
    kind: str
    amount: float
    amount_wei: int
    transaction: str


def statement(history: History, address: str) -> list[Item]:
    """In the order of rounds. The owner, who owes the pay, gets everyone's."""
    movements: list[tuple[int, str, str, int, str]] = []
    for finalized in history.finalized:
        transaction = finalized.finalized_by
        for kind, amounts in ("earned", finalized.paid_wei), ("slashed", finalized.burned_wei):
            movements += ((finalized.number, kind, peer, wei, transaction) for peer, wei in amounts.items() if wei)
    return [
        Item(number, history.name(account), account, kind, wei / WEI, wei, transaction)
        for number, kind, account, wei, transaction in sorted([*movements, *history.movements], key=lambda m: m[0])
        if address in (account, history.owner)
    ]
