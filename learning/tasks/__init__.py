"""Tasks: a model and the way to its data. Two are public data sets, one is a table, and any other is a user's own."""

from pathlib import Path
from typing import cast

from ...common.errors import BadInput
from ...plan import LocalPlan, Plan
from ..tables.schema import Schema
from ..weights import Network
from .digits import Digits
from .fashion_mnist import FashionMnist
from .own import Own
from .parts import Site
from .screened import Screened
from .seeding import seeded
from .table import Table
from .task import Records, Task

__all__ = ["Records", "Task", "load_task", "network_of"]


def load_task(plan: Plan, seed: int = 0) -> Task:
    """A published plan gives a task without files, and a local one adds the owner's and the peers'."""
    if not isinstance(plan, LocalPlan):
        return _task(plan, seed, [], 0)
    task = _task(plan, seed, [plan.path(name) for name in plan.local.data], plan.local.peers)
    return cast(Task, Screened(task, plan.local.screen, plan.folder)) if plan.local.screen else task


def network_of(task: Task, seed: int = 0) -> Network:
    """From a seed, so that members agree on what a model draws and keeps outside its weights and buffers."""
    with seeded(seed):
        return Network(task.model())


def _task(plan: Plan, seed: int, files: list[Path], peers: int) -> Task:
    choice, model = plan.task, str(plan.task.model)
    if choice.is_public:
        task = Digits(model, seed) if choice.name == "digits" else FashionMnist(model)
        task.files = files
        return task
    if choice.name != "table":
        return Own(plan, [Site(index, peers, files[index] if files else None) for index in range(peers)])
    validation, test = (
        plan.path(name) if name and isinstance(plan, LocalPlan) else None for name in (choice.validation, choice.test)
    )
    if plan.table:
        return Table(Schema.decode(plan.table.encode()), model, validation, test, files)
    if validation is None:
        raise BadInput("the plan is for a table, and has no schema.")
    from ..tables.fitting import fit  # It needs pandas.

    return Table(fit(validation, choice), model, validation, test, files)
