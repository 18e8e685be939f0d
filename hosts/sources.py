"""Where a query gets its chain and files: a member's gateway, or a local run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..ledger.contract import Contract
    from ..storage.blobs import Blobs


def is_member(home: Path | None) -> bool:
    return home is not None and (home.expanduser() / "member.json").is_file()


@contextmanager
def opened(home: Path | None, ipfs: bool = True) -> Iterator[tuple["Contract", "Blobs | None", Callable[[], str]]]:
    """The contract, the files, and a way to ask for the reader keys."""
    if home and is_member(home):
        from .member import Member

        member = Member(home)
        contract = member.contract()
        member.history(contract)
        yield contract, member.blobs, lambda: member.secrets().reader_keys
        return

    from ..network.home import Home

    folder = Home.existing(home)

    from ..ledger.contract import Contract
    from ..ledger.rpc import Rpc
    from ..network.services import reopen
    from ..storage.blobs import Blobs

    with reopen(folder, ipfs) as (rpc, address, api):
        yield Contract(Rpc(rpc), address), Blobs(api) if api else None, lambda: folder.keys.reader
