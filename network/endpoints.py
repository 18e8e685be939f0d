"""Where the processes of a local run find their federation."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..ledger.contract import Contract
from ..ledger.rpc import Rpc
from ..ledger.watch import Watch
from ..storage.blobs import Blobs

if TYPE_CHECKING:
    from ..node.federation import Federation


class _Shared(Blobs):
    def pin(self, *cids: str, timeout_s: float = 30) -> None:
        """All share one node, where `add` has pinned each file. A replica that lags would only undo retention."""


@dataclass(frozen=True)
class Endpoints:
    rpc: str
    ipfs: str
    contract: str

    def connect(self) -> "tuple[Federation, Watch]":
        from ..node.federation import Federation  # It needs torch, which the supervisor does without.

        contract = Contract(Rpc(self.rpc), self.contract)
        watch = Watch(contract, stream=True)
        return Federation(contract, _Shared(self.ipfs), watch.history), watch
