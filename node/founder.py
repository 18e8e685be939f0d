"""What an owner makes and checks before anything is published."""

from dataclasses import dataclass
from typing import cast

import safetensors.torch
import torch

from ..common.errors import BadInput
from ..learning import adequacy, vetting
from ..learning.codecs.coder import Coder
from ..learning.records import Records, arguments
from ..learning.tables.schema import Schema
from ..learning.tasks import Task, load_task, network_of
from ..learning.tasks.start import load_start, with_its_schema
from ..learning.tasks.table import Table
from ..learning.weights import Network
from ..plan import MAX_WEIGHTS, LocalPlan, Plan
from .federation import encode_model
from .preflight import check_model

VALIDATION_FORMAT = 1


@dataclass(frozen=True)
class Draft:
    """All that a new federation publishes."""

    plan: Plan
    model: bytes
    frozen: bytes | None
    validation: bytes
    """Not yet sealed."""
    max_file_bytes: int


def resolve(plan: LocalPlan) -> LocalPlan:
    """The plan with what the validation data decides: a table's schema, or the problem of a user's task."""
    choice = plan.task
    if choice.is_public or plan.table or (choice.name != "table" and choice.problem != "auto"):
        return plan
    if choice.name == "table" and choice.start:
        return with_its_schema(plan, plan.path(choice.start))
    task = load_task(plan)
    if choice.name == "table":
        return plan.model_copy(update={"table": cast(Table, task).schema.encode().decode()})
    problem = "regression" if task.validation().y.is_floating_point() else "classification"
    return plan.model_copy(update={"task": choice.model_copy(update={"problem": problem})})


def revealed(plan: Plan) -> list[str]:
    """What the published plan says of the validation data."""
    return Schema.decode(plan.table.encode()).reveals() if plan.table else []


def first_network(plan: LocalPlan, task: Task) -> Network:
    network = network_of(task, plan.local.seed)
    if network.size > MAX_WEIGHTS:
        raise BadInput(
            f"the model has {network.size:,} weights to train, and the limit is {MAX_WEIGHTS:,}. "
            "Choose a smaller one, or freeze a part with requires_grad_(False)."
        )
    if plan.task.start:
        load_start(network.module, plan.path(plan.task.start))
    return network


def check(plan: Plan, task: Task, network: Network) -> None:
    """Raises `BadInput` if the plan's own code, its model or its validation set will not do."""
    vetting.parts(plan)
    Coder(plan, network).check()
    adequacy.check(validation := task.validation())
    check_model(plan, network, task.recipe(), validation)
    if task.has_metrics:
        task.metrics(network.outputs(network.weights(), validation.x), validation.y)


def prepare(plan: LocalPlan, task: Task) -> Draft:
    """For a resolved plan, which is checked unless its run has done so."""
    network = first_network(plan, task)
    if not plan.fingerprints:
        check(plan, task, network)
    model, validation = encode_model(network, network.weights()), _encode(task.validation())
    return Draft(plan.published, model, network.frozen_file(), validation, network.max_file_bytes)


def _encode(validation: Records) -> bytes:
    parts = {f"x{number}": part for number, part in enumerate(arguments(validation.x))} | {"y": validation.y}
    apart = {name: part.clone(memory_format=torch.contiguous_format) for name, part in parts.items()}
    return safetensors.torch.save(apart, {"fedledger": str(VALIDATION_FORMAT)})
