"""The public documents on IPFS: the charter, and each round's report."""

from typing import Literal, TypeVar

from ..common.cid import Cid
from ..common.files import Data, Document
from ..plan import Plan
from ..storage.blobs import Blobs

D = TypeVar("D", bound=Document)

MAX_BYTES = 16 * 2**20

Verdict = Literal["usable", "missing", "too-large", "unreadable", "stale", "non-finite", "copied", "wrong-tensors"]
NOT_HELD: tuple[Verdict, ...] = ("missing", "too-large")
"""Verdicts without verified bytes behind them. A replica that holds the file refuses them."""
SLASHED: tuple[Verdict, ...] = ("copied", "wrong-tensors")


class Charter(Document):
    """What the owner publishes. The contract names it for good."""

    what = "the charter"
    plan: Plan
    reader: str
    """The age recipient that updates are sealed to."""
    validation: Cid
    validation_bytes: int
    frozen: Cid | None = None
    """The part of the model that nobody trains, and that no update or later model repeats."""


class Line(Data):
    """What a round made of one submission."""

    peer: str
    update: Cid
    verdict: Verdict
    size_bytes: int
    records: int
    bid: float
    evidence: float
    weight: float


class Report(Document):
    what = "the report"
    round: int
    base: Cid
    model: Cid
    workings: Cid
    """The agreed numbers, which are sealed since they would let a peer probe the validation set."""
    loss: float
    metrics: dict[str, float]
    """On the validation set."""
    progress: float
    lines: list[Line]


def read(blobs: Blobs, cid: str, kind: type[D]) -> D:
    return kind.decode(blobs.get(cid, MAX_BYTES))
