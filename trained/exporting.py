"""`fedledger export`: a round's model as safetensors, with its card beside it."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ..common.errors import BadInput
from ..common.files import write
from ..node.card import Card
from .page import page
from .saving import vacant
from .sources import Where, from_ledger, newest_model


@dataclass(frozen=True)
class Exported:
    file: Path
    card_file: Path
    card: Card


def export(
    file: Where,
    *,
    home: Where | None = None,
    round: int | None = None,
    rpc: str | None = None,
    contract: str | None = None,
    ipfs: str | None = None,
    code: Iterable[Where] = (),
    force: bool = False,
) -> Exported:
    """Write a round's model, by default the last, from a home or from `rpc`, `contract` and `ipfs`.

    The card goes to a .md file of the same name. Neither replaces a file without `force`.
    """
    path = vacant(file, force)
    if path.suffix not in ("", ".safetensors"):
        raise BadInput(f"an export is safetensors, and no other format. Name it {path.with_suffix('.safetensors')}.")
    beside = vacant(path.with_name(f"{path.name.removesuffix('.safetensors')}.md"), force)
    if rpc and contract and ipfs and not home:
        from ..ledger.contract import Contract
        from ..ledger.rpc import Rpc
        from ..storage.blobs import Blobs

        model = from_ledger(Contract(Rpc(rpc), contract), Blobs(ipfs), round, map(Path, code))
    elif rpc or contract or ipfs:
        raise BadInput("give either --home, or --rpc, --contract and --ipfs together.")
    else:
        model = newest_model(home, round)
    text = page(model, path.name)
    write(path, model.encode())
    write(beside, text.encode())
    return Exported(path, beside, model.card)
