"""`fedledger personalise`: the global model, fine-tuned on one peer's records without privacy, for that peer alone."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from ..common.errors import BadInput
from ..common.files import write
from ..hosts.sources import is_member
from ..learning.objective import Objective
from ..learning.records import Records, size_of
from ..learning.tasks import Task, load_task
from ..learning.tasks.seeding import seeded
from ..learning.training import batches_in, descend, descent_for, plain_gradients
from ..plan.section import show, suggest
from ..plan.task import DEFAULTS, OWN
from .model import Model, read_model
from .sources import Where, folder_of, load_model

FOLDS = 5  # One is held out, and another decides which passes to keep.
FEWEST = 20
PASSES = 12


@dataclass(frozen=True)
class Personalised:
    peer: str
    round: int
    """Of the global model that it started from."""
    unit: str
    """What the next two count: records, or people."""
    tuned_on: int
    held_out: int
    passes: int
    """Those that were kept. With none, the personal model is the global one."""
    global_metrics: dict[str, float | None]
    personal_metrics: dict[str, float | None]
    file: str


def personalise(
    *, home: Where | None = None, peer: str | None = None, round: int | None = None, data: Where | None = None
) -> Personalised:
    """Fine-tune on a peer's records, or on the file `data`, and keep the result in the home in place of any earlier.

    A local run needs the `peer`'s name. `load_personal` gives the model.
    """
    name, path, load = _peer(folder := folder_of(home), peer)
    model = load_model(home=folder, round=round)
    records = model.task.read(Path(data).expanduser()) if data else load(model.task)
    records, unit = records.take(records.heard()), "records" if records.people is None else "people"
    if (size := size_of(records)) < FEWEST:
        raise BadInput(f"{name} has {size} {unit}, and it takes {FEWEST} to fine-tune on some and compare on others.")
    with seeded(0):
        fold = folds(records)
        held_out, check, tune, both = (
            records.take(rows.nonzero().flatten()) for rows in (fold == 0, fold == 1, fold > 1, fold > 0)
        )
        weights, paces = model.weights, _paces(model, tune, check)
        for pace in paces:
            weights = _pass(model, weights, both, pace)
    if not weights.isfinite().all():
        weights, paces = model.weights, []
    personal = replace(model, weights=weights, personal=name)
    before, after = _measure(model, held_out), _measure(personal, held_out)
    path.parent.mkdir(mode=0o700, exist_ok=True)
    write(path, personal.encode())
    sizes = size_of(both), size_of(held_out)
    return Personalised(name, model.card.round, unit, *sizes, len(paces), before, after, str(path))


def load_personal(*, home: Where | None = None, peer: str | None = None) -> Model:
    name, path, _ = _peer(folder_of(home), peer)
    if not path.exists():
        raise BadInput(f"{name} has no personal model. Make one with `fedledger personalise`.")
    return read_model(path)


def folds(records: Records) -> Tensor:
    """Each record's fold, drawn by person if there are people, and otherwise evenly within each class."""
    order = torch.randperm(size_of(records))
    if records.people is not None:
        return (order % FOLDS)[records.people.unique(return_inverse=True)[1]]
    if not records.y.is_floating_point():
        order = order[records.y[order].argsort(stable=True)]
    return order.argsort() % FOLDS


def _paces(model: Model, tune: Records, check: Records) -> list[float]:
    """The share of the learning rate for each pass that lowered the loss on `check`. Any other is undone."""
    weights, pace, kept = model.weights, 1.0, []
    best = _loss(model, weights, check)
    for _ in range(PASSES):
        trial = _pass(model, weights, tune, pace)
        if trial.isfinite().all() and (loss := _loss(model, trial, check)) < best:
            weights, best = trial, loss
            kept.append(pace)
        else:
            pace /= 2
    return kept


def _pass(model: Model, weights: Tensor, records: Records, pace: float) -> Tensor:
    """A round's steps without privacy, whose batch and rate suit them better than a private plan's would."""
    plan, network, recipe = model.card.plan, model.network, model.task.recipe()
    training = plan.training
    if plan.privacy.mode != "off":
        plain = DEFAULTS.get(plan.task.name, OWN).plain
        settings = {"steps": plain["steps"], "batch": plain["batch"], "lr": min(training.lr, plain["lr"])}
        training = training.model_copy(update=settings | {"epochs": None, "clip": None, "batch_norm": "frozen"})
    steps = math.ceil(training.epochs * batches_in(len(records), training.batch)) if training.epochs else training.steps
    module, x = network.staged(records.x)
    gradients = plain_gradients(module, replace(records, x=x), training.batch, Objective(recipe.loss))
    descent = replace(descent_for(training, recipe, 1), pace=lambda _: pace, proximal=0.0)
    return weights + descend(network, weights, gradients, steps, training.lr, descent)


def _loss(model: Model, weights: Tensor, records: Records) -> float:
    return float(Objective(model.task.recipe().loss).mean(model.network.outputs(weights, records.x), records.y))


def _measure(model: Model, records: Records) -> dict[str, float | None]:
    found = model.task.metrics(model.outputs(records.x), records.y) | {"loss": _loss(model, model.weights, records)}
    return {name: value if math.isfinite(value) else None for name, value in found.items()}


def _peer(folder: Path, wanted: str | None) -> tuple[str, Path, Callable[[Task], Records]]:
    """A peer's name, the place of its personal model, and the way to its records."""
    from ..learning.population import seats
    from ..network.home import Home

    if is_member(folder):
        from ..hosts.member import Member
        from ..hosts.peer_node import records_of

        identity = Member(folder, "peer").identity
        if wanted not in (None, identity.name):
            raise BadInput(f"{folder} is the folder of {show(identity.name)}, and not of {show(wanted)}.")
        source = identity.source
        assert source is not None
        return identity.name, folder / "personal" / "model.safetensors", lambda task: records_of(task, source)[0]

    plan = Home(folder).manifest.plan
    names = [f"peer-{number}" for number in range(1, len(plan.local.cast) + 1)]
    if wanted is None:
        raise BadInput(f"a local run has several peers. Name one with --peer, from {names[0]} to {names[-1]}.")
    if wanted not in names:
        raise BadInput(f"there is no peer {show(wanted)}. {suggest(wanted, names)}")

    def load(_: Task) -> Records:
        return seats(plan.local, load_task(plan, plan.local.seed))[names.index(wanted)].records()

    return wanted, folder / "personal" / f"{wanted}.safetensors", load
