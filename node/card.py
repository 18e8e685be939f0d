"""What the ledger says of one round's model, and the copy of the latest that a home keeps for use offline."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from ..common.cid import Cid
from ..common.errors import BadInput
from ..common.files import Data, Document, write
from ..plan import WEI, Plan
from .documents import Report, read

if TYPE_CHECKING:
    from .federation import Federation

LATEST = "latest.safetensors"
FROZEN = "frozen.safetensors"


class Contributor(Data):
    """A peer that had sent an update by the card's round, as things stood then."""

    name: str
    address: str
    records: int
    updates: int
    score: float
    earned: float
    epsilon: float | None
    """What it stated for this federation. None is no privacy."""
    epsilon_total: float | None = None
    """What its data set has spent in all federations until now, where that is known and has a bound."""
    unbounded: bool = False
    """Whether its data set is known to have been used without privacy."""


class Card(Document):
    what = "the model card"
    plan: Plan
    contract: str
    round: int
    cid: Cid
    """Of the weights that were trained, as the chain names them."""
    frozen: Cid | None
    validation_metrics: dict[str, float]
    test_metrics: dict[str, float | None] | None = None
    epsilon: float | None
    """The largest of the contributors'. None is no privacy."""
    contributors: list[Contributor]


def card_of(federation: "Federation", number: int | None = None) -> Card:
    """Of a finalized round, by default the last. Round 0 is the first model."""
    from ..ledger.results import HALVING

    history = federation.history
    count = len(history.finalized)
    if number is None and not count:
        raise BadInput("no round is finalized yet, so there is no trained model.")
    if not 0 <= (number := count if number is None else number) <= count:
        raise BadInput(f"there is no finalized round {number}. Use 0, for the first model, to {count}.")
    updates, scores, earned = Counter(), Counter(), Counter()
    for later in history.rounds[number:]:  # Taken off the totals, since a node asks for the last round's every round.
        updates.update(later.submissions.keys())
        scores.update(later.scores)
        earned.update(later.paid_wei)
    private, spent = federation.plan.privacy.mode != "off", history.epsilons(number)
    contributors = [
        Contributor(
            name=member.name,
            address=peer,
            records=member.records,
            updates=member.updates - updates[peer],
            score=(member.score - scores[peer]) / HALVING,
            earned=(member.earned_wei - earned[peer]) / WEI,
            epsilon=spent[peer] if private else None,
        )
        for peer, member in history.members.items()
        if peer in spent
    ]
    result = history.finalized[number - 1].result if number else None
    report = read(federation.blobs, result.report, Report) if result else None
    return Card(
        plan=federation.plan,
        contract=federation.contract.address,
        round=number,
        cid=history.model(number),
        frozen=federation.charter.frozen,
        validation_metrics=report.metrics | {"loss": report.loss} if report else {},
        epsilon=history.epsilon(number) if private else None,
        contributors=contributors,
    )


def keep(folder: Path, federation: "Federation") -> None:
    """Store the last finalized round's weights, with the card as their header, and the frozen base once."""
    if not federation.history.finalized:
        return
    card, network = card_of(federation), federation.network
    if not (folder / FROZEN).exists() and (frozen := network.frozen_file()):
        write(folder / FROZEN, frozen)
    write(folder / LATEST, network.encode(federation.weights(card.cid), card.encode().decode()))
