"""One federation as a member sees it: its contract, its files and its plan."""

from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from ..common.cid import cid_of
from ..common.errors import FedledgerError
from ..common.files import Document, write
from ..learning.tasks import load_task, network_of
from ..learning.weights import Network, WrongTensors, parse
from ..ledger.contract import Contract
from ..ledger.history import History, Round, Terms
from ..plan import WEI, Plan
from ..storage.blobs import Blobs
from .documents import Charter, read


class ModelHeader(Document):
    """It names no round, so that the same weights have the same CID."""

    what = "the model"


def encode_model(network: Network, weights: Tensor) -> bytes:
    return network.encode(weights, ModelHeader().encode().decode())


def terms_of(plan: Plan) -> Terms:
    return Terms(
        rounds=plan.training.rounds,
        deadline_s=plan.round.deadline_s,
        min_peers=plan.round.min_peers,
        stake_wei=plan.pay.stake_wei,
        reward_per_halving_wei=int(plan.pay.reward_per_halving * WEI),
        leave_delay_s=plan.pay.leave_delay_s,
        timeout_s=plan.pay.timeout_s,
    )


@dataclass
class Federation:
    contract: Contract
    blobs: Blobs
    history: History
    kept: Path | None = None
    """Where the frozen base is kept, so that it is fetched once."""

    def __post_init__(self) -> None:
        self.charter = read(self.blobs, self.history.charter, Charter)
        self.plan = self.charter.plan
        if self.history.terms != terms_of(self.plan):  # More rounds would spend more privacy than the plan says.
            raise FedledgerError("the contract's terms are not those of the published plan")
        self.task = load_task(self.plan)  # This member's own copy of the code.
        self.network, self.recipe = network_of(self.task), self.task.recipe()
        if (frozen := self.charter.frozen) or self.network.base():
            self.network.load_frozen(self._fetch_frozen(frozen))
        self.fetch_s = 5 + self.network.max_file_bytes / 1e6
        """How long a model or an update may take to arrive."""

    def _fetch_frozen(self, cid: str | None) -> bytes:
        """The owner's, since a member's own copy of the code may build another."""
        if cid is None:
            raise FedledgerError("the charter names no frozen base, and this member's model has one")
        if self.kept and self.kept.exists() and cid_of(data := self.kept.read_bytes()) == cid:
            return data
        data = self.blobs.get(cid, limit := self.network.max_frozen_bytes, 30 + limit / 1e6)
        if self.kept:
            write(self.kept, data)
        return data

    def reader(self, current: Round) -> str:
        """The age recipient that a round's updates and workings are sealed to."""
        return current.reader or self.charter.reader

    def weights(self, cid: str) -> Tensor:
        header, tensors = parse(self.blobs.get(cid, self.network.max_file_bytes, self.fetch_s))
        ModelHeader.decode(header.encode())
        try:
            return self.network.decode(tensors)
        except WrongTensors:
            raise FedledgerError(f"the model {cid} does not have the tensors of the plan's task") from None
