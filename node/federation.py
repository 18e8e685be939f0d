"""One federation as a member sees it: its contract, its files and its plan."""

from dataclasses import dataclass

from torch import Tensor

from ..common.errors import FedledgerError
from ..common.files import Document
from ..learning.tasks import load_task
from ..learning.weights import Network, WrongTensors, parse
from ..ledger.contract import Contract
from ..ledger.history import History
from ..storage.blobs import Blobs
from .documents import Charter, read


class ModelHeader(Document):
    """It names no round, so that the same weights have the same CID."""

    what = "the model"


def encode_model(network: Network, weights: Tensor) -> bytes:
    return network.encode(weights, ModelHeader().encode().decode())


@dataclass
class Federation:
    contract: Contract
    blobs: Blobs
    history: History

    def __post_init__(self) -> None:
        self.charter = read(self.blobs, self.history.charter, Charter)
        self.plan = self.charter.plan
        self.network = Network(load_task(self.plan.task, seed=0).model())  # This member's own copy of the code.

    def weights(self, cid: str) -> Tensor:
        header, tensors = parse(self.blobs.get(cid, self.network.max_file_bytes))
        ModelHeader.decode(header.encode())
        try:
            return self.network.decode(tensors)
        except WrongTensors:
            raise FedledgerError(f"the model {cid} does not have the tensors of the plan's task") from None
