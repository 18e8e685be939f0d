"""A peer on its own host. It makes outbound connections only, all to the gateway."""

import logging
import math
from functools import partial
from pathlib import Path
from typing import Any

from ..common.errors import FedledgerError
from ..learning.records import size_of
from ..learning.screening import screen_by
from ..learning.split import deal
from ..learning.tasks import Records, Task, flower, load_task, network_of
from ..learning.tasks.own import Own
from ..learning.tasks.parts import Site
from ..ledger import abi
from ..node.card import keep
from ..node.federation import Federation
from ..node.peer import Peer, attend
from ..node.preflight import check_model
from ..node.trainer import cost_of
from ..plan import Plan
from ..privacy.budget import Budget, BudgetSpent
from ..storage.recent import RecentBlobs
from .member import Member, NotYet, Source
from .session import Pulse, connected
from .vigil import Vigil, beating, persist

log = logging.getLogger(__name__)


def run(member: Member) -> None:
    """Take part until the federation ends."""
    source = member.identity.source
    assert source is not None
    plan, budget = member.identity.plan, _budget(member.path, source)
    records, findings = records_of(load_task(plan), source)
    for line in findings:
        log.info("%s", line)
    blobs = RecentBlobs(member.identity.gateway, member.access, member.path / "recent")

    def session() -> None:
        with connected(member, blobs) as (federation, watch):
            if (seat := federation.history.members.get(member.address)) is None:
                if federation.history.ended is not None:
                    raise FedledgerError("the federation ended before this peer was admitted.")
                raise NotYet("the owner has not admitted this peer yet.")
            if seat.status == "admitted":
                _check_code(federation)
            vigil = Vigil(member, federation.history, partial(keep, member.path, federation))
            memory = member.path / "peer.safetensors"
            peer = Peer(federation, member.identity.key, records, budget, source.bid, memory=memory)
            attend(federation, watch, [peer], vigil.tick)

    with beating(Pulse(member).beat):
        persist(session)


def quote(home: Path, plan: Plan, source: Source, contract: str | None) -> dict[str, Any]:
    """What a plan would cost a peer's data set. Raises `BudgetSpent` if that passes its ceiling."""
    task, budget = load_task(plan), _budget(home, source)
    records, findings = records_of(task, source)
    network, recipe = network_of(task), task.recipe()
    check_model(plan, network, recipe, records)
    if recipe.fit:
        flower.check(network.module, records)
    cost = cost_of(plan, records)
    try:
        after = budget.check(contract or "", cost)
    except BudgetSpent as error:
        raise BudgetSpent(f"{error} Local runs count too. To allow more, give a higher --ceiling, or inf.") from None
    spent, ceiling = budget.spent(cost.delta), budget.ceiling
    figures = {"spent": spent, "asked": cost.epsilon, "after": after, "ceiling": ceiling, "left": ceiling - after}
    about = {"records": size_of(records), "notes": [*(task.notes(source.file) if source.file else ()), *findings]}
    return about | {name: value if value < math.inf else None for name, value in figures.items()}


def records_of(task: Task, source: Source) -> tuple[Records, list[str]]:
    """A peer's records, and what screening found in them."""
    index, count = source.shard or (1, 1)
    if source.file:
        records = task.read(source.file)
    elif isinstance(task, Own):
        records = task.at(Site(index - 1, count))
    else:
        records = task.train(deal(task.labels(), count, None, seed=0)[index - 1])
    if source.screen is None:
        return records, []
    records, findings = screen_by(source.screen, records, task)
    return records, findings.lines()


def _budget(home: Path, source: Source) -> Budget:
    return Budget(home / source.budget, source.ceiling or math.inf)


def _check_code(federation: Federation) -> None:
    """Before staking: the owner deployed this release's contract, and not one that could keep the stake."""
    deployment = federation.contract.rpc.call("eth_getTransactionByHash", federation.history.deployment)
    if not deployment or deployment["to"] or not deployment["input"].startswith(abi.BYTECODE):
        raise FedledgerError(
            f"the contract at {federation.contract.address} is not the one that this fedledger ships, so this peer "
            "does not stake. Use the same release as the owner."
        )
