"""An update as a sealed file: how a peer packs it, and what a replica finds in it."""

from dataclasses import dataclass

from pydantic import Field
from torch import Tensor

from ..common.files import Document, Unreadable
from ..learning.player import MAX_BID
from ..learning.state import Update
from ..learning.weights import WrongTensors, parse
from ..ledger.history import Round
from ..storage.blobs import TooLarge, Unavailable
from ..storage.sealing import seal, unseal
from .documents import Verdict
from .federation import Federation

MAX_CHANGE = 1e3  # Far above any training. Under `mean`, much more would drown others' updates in rounding errors.
MAX_STATISTIC = 1e15  # Running statistics are in the data's own units, and a variance in their square.


class UpdateHeader(Document):
    what = "the update"
    chain: int
    contract: str
    round: int
    base: str
    sender: str
    records: int = Field(ge=1)
    bid: float = Field(ge=0, le=MAX_BID)
    """The price that the peer asks, in ether. The report publishes it."""


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    cid: str | None = None
    """Set, with the size, if the file is held."""
    size_bytes: int = 0
    update: Update | None = None
    cause: str = ""


def header_for(federation: Federation, current: Round, sender: str, records: int, bid: float = 0.0) -> UpdateHeader:
    domain = federation.contract.domain
    where = {"chain": domain.chain, "contract": domain.contract, "round": current.number, "base": current.base}
    return UpdateHeader(**where, sender=sender, records=records, bid=bid)


def pack(federation: Federation, current: Round, header: UpdateHeader, change: Tensor) -> bytes:
    return seal(federation.network.encode(change, header.encode().decode()), federation.reader(current))


def examine(federation: Federation, current: Round, peer: str, reader_key: str, timeout_s: float) -> Finding:
    """Fetch and judge one submission. Whatever the peer sent, this gives a verdict."""
    cid = current.submissions[peer]
    try:
        sealed = federation.blobs.get(cid, federation.network.max_file_bytes, timeout_s)
    except Unavailable as error:
        return Finding("too-large" if isinstance(error, TooLarge) else "missing", cause=str(error))
    try:
        text, tensors = parse(unseal(sealed, reader_key))
        header = UpdateHeader.decode(text.encode())
        if header.sender.lower() != peer.lower():
            return Finding("copied", cid, len(sealed))
        if header != header_for(federation, current, peer, header.records, header.bid):
            return Finding("stale", cid, len(sealed))
        change = federation.network.decode(tensors)
    except Unreadable as error:
        return Finding("wrong-tensors" if isinstance(error, WrongTensors) else "unreadable", cid, len(sealed))
    if not (change[: federation.network.trained].abs().max() <= MAX_CHANGE and change.abs().max() <= MAX_STATISTIC):
        return Finding("non-finite", cid, len(sealed))
    records = min(header.records, federation.history.members[peer].records)
    return Finding("usable", cid, len(sealed), Update(peer, records, change, header.bid))
