"""Reads and checks all that a user brings to a local run, before a folder is made or a budget is touched."""

from collections.abc import Callable

import torch

from ..common import code
from ..common.errors import BadInput
from ..learning.digest import digest_of
from ..learning.population import behaviour_of, seats
from ..learning.records import Records, arguments
from ..learning.tasks import Task, flower, load_task
from ..learning.tasks.own import data_set_of
from ..node.founder import check, first_network, resolve, revealed
from ..node.trainer import private_steps
from ..plan import LocalPlan
from ..privacy.budget import budget_path
from .processes import cores


class Inspector:
    """For a helper process, which has the machine to itself."""

    def __init__(self, say: Callable[[str], None]) -> None:
        torch.set_num_threads(cores())
        self._say = say

    def check(self, plan: LocalPlan, on_ray: bool) -> LocalPlan:
        return preflight(plan, self._say, on_ray)


def preflight(plan: LocalPlan, say: Callable[[str], None], on_ray: bool = False) -> LocalPlan:
    """The plan with its schema, its data sets' budgets, and the fingerprints by which a resumed run knows its data."""
    plan = resolve(plan)
    task = load_task(plan, plan.local.seed)
    if on_ray and task.recipe().fit:
        raise BadInput("a Flower client keeps its own state between rounds, so it cannot train on Ray. Remove --ray.")
    names = [str(plan.path(name).resolve()) for name in plan.local.data]
    if len(set(names)) < len(names):
        raise BadInput(f"[local] data names {max(names, key=names.count)} twice. Each peer needs its own records.")
    for line in revealed(plan):
        say(line)
    network = first_network(plan, task)
    check(plan, task, network)
    found = fingerprints(plan, task, say)
    if plan.privacy.mode != "off":
        _refuse_copies(found)
    if plan.task.start:
        found["the first model"] = digest_of(network.module.state_dict().values())
    for load in task.sites()[:1] if task.recipe().fit else ():
        flower.check(network.module, load())
    for seat in seats(plan.local, task):
        behaviour_of(seat.behaviour, seat.strength, plan.code)
        if plan.privacy.mode != "off":
            private_steps(plan.training, seat.size)
    for name in plan.local.references:
        code.load(name, plan.code)
    for name in plan.local.data:
        for note in task.notes(plan.path(name)):
            say(f"{name}: {note}")
    if not names and code.is_reference(plan.task.name):
        names = [data_set_of(plan, index) for index in range(plan.local.peers)]
    return plan.model_copy(update={"fingerprints": found, "budgets": plan.budgets or list(map(budget_path, names))})


def fingerprints(plan: LocalPlan, task: Task, say: Callable[[str], None] = lambda _: None) -> dict[str, str]:
    found = {"the validation data": _fingerprint(task.validation())}
    for index, load in enumerate(task.sites()):
        name, records = plan.local.data[index] if plan.local.data else f"peer-{index + 1}", load()
        found[f"the data of {name}"] = _fingerprint(records)
        if plan.local.screen and records.muted is not None:
            say(f"{name}: screening mutes {int(records.muted.sum()):,} of {len(records):,} records")
    return found | {"the test data": _fingerprint(task.test())} if task.has_test else found


def check_unchanged(plan: LocalPlan, task: Task) -> None:
    """Before a user's data is read again in the course of a run."""
    for what, found in fingerprints(plan, task).items() if plan.fingerprints else ():
        if found != plan.fingerprints[what]:
            raise BadInput(f"{what} has changed since the run began. Restore it, and the same command resumes.")


def _refuse_copies(found: dict[str, str]) -> None:
    """A peer's epsilon would not hold for records that others read or train on too."""
    seen: dict[str, str] = {}
    for what, fingerprint in found.items():
        other = seen.setdefault(fingerprint.partition(" ")[0], what)
        if other != what and {other, what} != {"the validation data", "the test data"}:
            raise BadInput(f"{what} is the same as {other}. Privacy needs each peer's records to be its own alone.")


def _fingerprint(records: Records) -> str:
    """Of the records, and after a space of which are muted."""
    return f"{digest_of([*arguments(records.x), records.y, records.people])} {digest_of([records.muted])}"
