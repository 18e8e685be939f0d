"""Where a query gets its chain and files: a member's gateway, or a local run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..ledger.contract import Contract
    from ..ledger.outline import Outline
    from ..storage.blobs import Blobs


def is_member(home: Path | None) -> bool:
    return home is not None and (home.expanduser() / "member.json").is_file()


@dataclass(frozen=True)
class Opened:
    contract: "Contract"
    blobs: "Blobs | None"
    reader_keys: Callable[[], str]
    outline: "Outline | None" = None
    """A member's, which was read to see that the chain still has what the member saw."""


@contextmanager
def opened(home: Path | None, ipfs: bool = True) -> Iterator[Opened]:
    if home and is_member(home):
        from ..ledger.outline import Outline
        from .member import Member

        member = Member(home)
        contract = member.contract()
        yield Opened(contract, member.blobs, lambda: member.secrets().reader_keys, member.checked(contract, Outline))
        return

    from ..network.home import Home

    folder = Home.existing(home)

    from ..ledger.contract import Contract
    from ..ledger.rpc import Rpc
    from ..network.services import reopen
    from ..storage.blobs import Blobs

    with reopen(folder, ipfs) as (rpc, address, api):
        yield Opened(Contract(Rpc(rpc), address), Blobs(api) if api else None, lambda: folder.keys.reader)
