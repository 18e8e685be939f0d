"""A peer on its own host. It makes outbound connections only, all to the gateway."""

import math
from functools import partial
from pathlib import Path
from typing import Any

from ..common.errors import BadInput, FedledgerError
from ..common.files import write
from ..learning.arrays import read_inputs, read_records
from ..learning.split import deal
from ..learning.tasks import Records, load_task
from ..learning.weights import Network, parse
from ..ledger import abi
from ..node.federation import Federation, encode_model
from ..node.peer import Peer, attend
from ..node.trainer import cost_of
from ..plan import Plan
from ..privacy.budget import Budget
from .member import Member, NotYet, Source
from .session import Pulse, connected
from .vigil import Vigil, beating, persist

MODEL = "model.safetensors"


def run(member: Member) -> None:
    """Take part until the federation ends."""
    source = member.identity.source
    assert source is not None
    records, budget = _records(member.identity.plan, source), _budget(member.path, source)

    def session() -> None:
        with connected(member, member.blobs) as (federation, watch):
            if (seat := federation.history.members.get(member.address)) is None:
                if federation.history.ended is not None:
                    raise FedledgerError("the federation ended before this peer was admitted.")
                raise NotYet("the owner has not admitted this peer yet.")
            if seat.status == "admitted":
                _check_code(federation)
            vigil = Vigil(member, federation.history, partial(_keep_model, member, federation))
            attend(federation, watch, [Peer(federation, member.identity.key, records, budget)], vigil.tick)

    with beating(Pulse(member).beat):
        persist(session)


def quote(home: Path, plan: Plan, source: Source, contract: str | None) -> dict[str, Any]:
    """What a plan would cost a peer's data set. Raises `BudgetSpent` if that passes its ceiling."""
    records, budget = _records(plan, source), _budget(home, source)
    cost = cost_of(plan, records)
    spent, after, ceiling = budget.spent(cost.delta), budget.check(contract or "", cost), budget.ceiling
    figures = {"spent": spent, "asked": cost.epsilon, "after": after, "ceiling": ceiling, "left": ceiling - after}
    return {"records": len(records)} | {name: value if value < math.inf else None for name, value in figures.items()}


def predict(member: Member, file: Path) -> list[int]:
    """Each record's class, by the last model that this peer verified. It needs no network."""
    if not (member.path / MODEL).exists():
        raise BadInput(f"{member.identity.name} has no model yet. Its node keeps the latest that it has seen.")
    task = load_task(member.identity.plan, seed=0)
    network = Network(task.model())
    weights = network.decode(parse((member.path / MODEL).read_bytes())[1])
    return network.outputs(weights, read_inputs(file, task)).argmax(1).tolist()


def _records(plan: Plan, source: Source) -> Records:
    task = load_task(plan, seed=0)
    if source.file:
        return read_records(source.file, task)
    assert source.shard is not None
    return task.train(deal(task.labels(), source.shard[1], None, seed=0)[source.shard[0] - 1])


def _budget(home: Path, source: Source) -> Budget:
    return Budget(home / source.budget, source.ceiling or math.inf)


def _keep_model(member: Member, federation: Federation) -> None:
    if finalized := len(federation.history.finalized):
        write(
            member.path / MODEL,
            encode_model(federation.network, federation.weights(federation.history.model(finalized))),
        )


def _check_code(federation: Federation) -> None:
    """Before staking: the owner deployed this release's contract, and not one that could keep the stake."""
    deployment = federation.contract.rpc.call("eth_getTransactionByHash", federation.history.deployment)
    if not deployment or deployment["to"] or not deployment["input"].startswith(abi.BYTECODE):
        raise FedledgerError(
            f"the contract at {federation.contract.address} is not the one that this fedledger ships, so this peer "
            "does not stake. Use the same release as the owner."
        )
