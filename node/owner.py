"""The owner: publishes a plan and its validation set, and deploys the contract."""

from collections.abc import Sequence

import safetensors.torch

from ..common.files import check_format
from ..learning.records import Records
from ..learning.weights import parse
from ..ledger.contract import Contract
from ..ledger.history import History
from ..ledger.rpc import Rpc
from ..ledger.wallet import Wallet
from ..plan import Plan
from ..storage.blobs import Blobs
from ..storage.sealing import seal, unseal
from .documents import Charter
from .federation import terms_of
from .founder import VALIDATION_FORMAT, Draft


def create(
    draft: Draft,
    aggregators: Sequence[str],
    reader: str,
    owner: Wallet,
    rpc: Rpc,
    blobs: Blobs,
    confirmations: int = 0,
) -> Contract:
    """A new federation with an empty pool, so that one that is lost in a crash takes no money with it.

    Only the holders of `reader`'s key can open the validation set.
    """
    sealed = seal(draft.validation, reader)
    charter = Charter(
        plan=draft.plan,
        reader=reader,
        validation=blobs.add(sealed),
        validation_bytes=len(sealed),
        frozen=blobs.add(draft.frozen) if draft.frozen else None,
    )
    published, first_model = blobs.add(charter.encode()), blobs.add(draft.model)
    return Contract.deploy(rpc, owner, terms_of(draft.plan), aggregators, published, first_model, confirmations)


def fill_pool(contract: Contract, history: History, plan: Plan, owner: Wallet) -> bool:
    """Before the first round, bring the pool up to the plan's. Says whether the history still lacked that."""
    if history.rounds or history.first_pool_wei >= plan.pay.pool_wei:
        return False
    if (due_wei := plan.pay.pool_wei - contract.read("poolWei")[0]) > 0:  # Or else it only lacks confirmations.
        contract.send(owner, "fund", value_wei=due_wei)
    return True


def open_validation(charter: Charter, blobs: Blobs, reader_key: str) -> Records:
    data = unseal(blobs.get(charter.validation, charter.validation_bytes, timeout_s=300), reader_key)
    check_format("the validation set", int(parse(data)[0]), VALIDATION_FORMAT)
    parts = safetensors.torch.load(data)
    x = tuple(parts[f"x{number}"] for number in range(len(parts) - 1))
    return Records(x[0] if len(x) == 1 else x, parts["y"])
