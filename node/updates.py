"""An update as a sealed file: how a peer packs it, and what a replica finds in it."""

from dataclasses import dataclass

import torch
from pydantic import Field
from torch import Tensor

from ..common.files import Document, Unreadable
from ..learning.codecs.coder import Coder
from ..learning.player import MAX_BID
from ..learning.state import Update
from ..learning.weights import WrongTensors
from ..ledger.history import Round
from ..storage.blobs import TooLarge, Unavailable
from ..storage.sealing import seal, unseal
from .documents import Verdict
from .federation import Federation
from .residual import Residual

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
    size_bytes: int = 0
    """Set if the file is held."""
    update: Update | None = None
    cause: str = ""


def header_for(federation: Federation, current: Round, sender: str, records: int, bid: float = 0.0) -> UpdateHeader:
    domain = federation.contract.domain
    where = {"chain": domain.chain, "contract": domain.contract, "round": current.number, "base": current.base}
    return UpdateHeader(**where, sender=sender, records=records, bid=bid)


def pack(
    federation: Federation, current: Round, header: UpdateHeader, change: Tensor, residual: Residual | None = None
) -> bytes:
    """Under error feedback it drafts the next residual, which the caller confirms once these bytes may leave."""
    coder = Coder(federation.plan, federation.network)
    if not (residual and coder.codec.feedback):
        return seal(coder.encode(change, header.encode().decode()), federation.reader(current))
    data = coder.encode(change := residual.added_to(change), header.encode().decode())
    sent = coder.decode(coder.parse(data)[1])
    # An update that will be left out leaves nothing behind to spoil the next.
    lost = change - sent if _is_bounded(sent, federation.network.trained) else torch.zeros_like(change)
    residual.draft(sealed := seal(data, federation.reader(current)), lost)
    return sealed


def examine(federation: Federation, current: Round, peer: str, reader_key: str, timeout_s: float) -> Finding:
    """Fetch and judge one submission. Whatever the peer sent, this gives a verdict."""
    cid, coder = current.submissions[peer], Coder(federation.plan, federation.network)
    try:
        size = len(data := federation.blobs.get(cid, coder.max_file_bytes, timeout_s))
    except Unavailable as error:
        return Finding("too-large" if isinstance(error, TooLarge) else "missing", cause=str(error))
    try:
        data = unseal(data, reader_key)  # Under one name, so that the sealed copy is freed.
        text, tensors = coder.parse(data)
        header = UpdateHeader.decode(text.encode())
        if header.sender.lower() != peer.lower():
            return Finding("copied", size)
        if header != header_for(federation, current, peer, header.records, header.bid):
            return Finding("stale", size)
        change = coder.decode(tensors)
    except Unreadable as error:
        return Finding("wrong-tensors" if isinstance(error, WrongTensors) else "unreadable", size)
    if not _is_bounded(change, federation.network.trained):
        return Finding("non-finite", size)
    records = min(header.records, federation.history.members[peer].records)
    return Finding("usable", size, Update(peer, records, change, header.bid))


def _is_bounded(change: Tensor, trained: int) -> bool:
    values = change.numpy()
    parts = (values[:trained], MAX_CHANGE), (values[trained:], MAX_STATISTIC)
    return all(-most <= part.min(initial=0) and part.max(initial=0) <= most for part, most in parts)
