"""The owner: publishes a plan and its validation set, and deploys the contract."""

from collections.abc import Sequence

import safetensors.torch
from torch import nn

from ..common.files import check_format
from ..learning.tasks import Records
from ..learning.weights import Network, parse
from ..ledger.contract import Contract
from ..ledger.history import Terms
from ..ledger.rpc import Rpc
from ..ledger.wallet import Wallet
from ..plan import WEI, Plan
from ..storage.blobs import Blobs
from ..storage.sealing import seal, unseal
from .documents import Charter
from .federation import encode_model

VALIDATION_FORMAT = 1


def create(
    plan: Plan,
    model: nn.Module,
    validation: Records,
    aggregators: Sequence[str],
    reader: str,
    owner: Wallet,
    rpc: Rpc,
    blobs: Blobs,
) -> Contract:
    """A new federation that waits for its peers. Only the holders of `reader`'s key can open the validation set."""
    sealed = seal(safetensors.torch.save(validation._asdict(), {"fedledger": str(VALIDATION_FORMAT)}), reader)
    charter = Charter(plan=plan, reader=reader, validation=blobs.add(sealed), validation_bytes=len(sealed))
    network = Network(model)
    published, first_model = blobs.add(charter.encode()), blobs.add(encode_model(network, network.weights()))
    return Contract.deploy(rpc, owner, terms_of(plan), aggregators, published, first_model, plan.pay.pool_wei)


def terms_of(plan: Plan) -> Terms:
    return Terms(
        rounds=plan.training.rounds,
        deadline_s=plan.round.deadline_s,
        min_peers=plan.round.min_peers,
        stake_wei=int(plan.pay.stake * WEI),
        reward_per_halving_wei=int(plan.pay.reward_per_halving * WEI),
    )


def open_validation(charter: Charter, blobs: Blobs, reader_key: str) -> Records:
    data = unseal(blobs.get(charter.validation, charter.validation_bytes, timeout_s=300), reader_key)
    check_format("the validation set", int(parse(data)[0]), VALIDATION_FORMAT)
    return Records(**safetensors.torch.load(data))
