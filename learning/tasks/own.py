"""A user's own task, from the parts that `task.py:make_task` gives."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...common import code
from ...common.errors import BadInput
from ...plan import Plan
from ..arrays import read_arrays
from ..metrics import measure
from ..modules import call, feed
from ..recipe import Recipe
from ..records import Inputs, Records, arguments, each
from ..weights import Network
from . import flower, parts
from .datasets import tensors, to_records
from .parts import Site
from .seeding import seeded
from .task import Task

MAX_COLUMNS = 32  # Integers in wider rows are taken for a sequence, with one vocabulary.


def data_set_of(plan: Plan, index: int) -> str:
    """The name of a site's data set, when the task finds it without being given a file."""
    return f"{code.path_of(plan.task.name, plan.code).resolve()}#{index}"


class Own(Task):
    def __init__(self, plan: Plan, sites: Sequence[Site] = ()) -> None:
        self._name, self._problem, self._sites = plan.task.name, plan.task.problem, sites
        with seeded(0), code.blamed(self._name):
            self._parts: parts.Task = code.load(self._name, plan.code)()
        if not isinstance(self._parts, parts.Task):
            raise BadInput(f"{self._name} should return a fedledger.Task, and gave {type(self._parts).__name__}.")
        if self._parts.client and plan.privacy.mode == "record":
            raise BadInput(
                f"{self._name} has a Flower client, whose training loop is its own, so record-level privacy cannot "
                'be promised. Say mode = "off" under [privacy], or remove the client and let fedledger train.'
            )
        if isinstance(loss := self._parts.loss, type):
            raise BadInput(f"{self._name}: the loss is a class. Call it, as in loss={loss.__name__}().")
        if isinstance(loss, nn.BCELoss) or loss is nn.functional.binary_cross_entropy:
            raise BadInput(f"{self._name}: scoring needs logits. Drop the last sigmoid, and use BCEWithLogitsLoss.")
        self.has_test, self.has_metrics = self._parts.test is not None, bool(self._parts.metrics)

    def model(self) -> nn.Module:
        given = self._parts.model
        with code.blamed(f"the model of {self._name}"):
            module = given if isinstance(given, nn.Module) else given()
            if not isinstance(module, nn.Module):
                raise BadInput(f"the model of {self._name} should be a torch.nn.Module, not {type(module).__name__}.")
            # It may be shared. A tensor that was computed from its weights, as by weight_norm, refuses to be copied.
            computed = (t for part in module.modules() for t in vars(part).values() if isinstance(t, Tensor))
            return deepcopy(module, {id(t): t.detach().clone() for t in computed if not t.is_leaf}).cpu()

    def recipe(self) -> Recipe:
        loss = self._parts.loss
        if loss is not None and loss.__module__.startswith("torch.nn."):
            loss = partial(_like_outputs, loss)
        return Recipe(loss=loss, optimiser=self._parts.optimiser, fit=flower.fit if self._parts.client else None)

    def validation(self) -> Records:
        return self._records("the validation data", self._parts.validation)

    def test(self) -> Records:
        return self._records("the test data", self._parts.test) if self.has_test else self.validation()

    def sites(self) -> Sequence[Callable[[], Records]]:
        return [partial(self.at, site) for site in self._sites]

    def read(self, path: Path) -> Records:
        return self.at(Site(0, 1, path))

    def at(self, site: Site) -> Records:
        data, client = self._parts.data, self._parts.client
        if site.path and not site.path.exists():
            raise BadInput(f"there is no file or folder {site.path}.")
        if not callable(data) and not (isinstance(data, list) and len(data) == site.count and not site.path):
            raise BadInput(
                f"the data of {self._name} should be a function of the site, or, without files, a list with an entry "
                f"for each of the {site.count} peers."
            )
        what = f"the data of {site.path or f'peer {site.index + 1}'}"
        records = self._records(what, partial(data, site) if callable(data) else data[site.index])
        if client is None:
            return records
        return flower.ClientRecords(**vars(records), client=cache(partial(client, site)), original=records)

    def inputs(self, path: Path) -> Inputs:
        with self._reading(f"the inputs in {path}"):
            x = tensors(self._parts.inputs(path) if self._parts.inputs else read_arrays(path), self._names)
            return self._fitting(x[0] if len(x) == 1 else tuple(x))[0]

    def metrics(self, outputs: Tensor, y: Tensor) -> dict[str, float]:
        found = measure(outputs, y)
        for name, metric in self._parts.metrics.items():
            with code.blamed(f"the metric {name} of {self._name}"):
                found[name] = float(metric(outputs, y))
        return found

    @cached_property
    def _probe(self) -> nn.Module:
        with seeded(0):  # Building it must not move the generators that a user's code draws from.
            return Network(self.model()).module.eval()

    @property
    def _names(self) -> list[str]:
        with suppress(ValueError):  # A traced model has no signature.
            return list(inspect.signature(self._probe.forward).parameters)
        return []

    @contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        """Always from one seed, so that a random split gives every process the same disjoint parts."""
        try:
            with seeded(0), code.blamed(self._name):
                yield
        except BadInput as error:
            raise BadInput(f"{what}: {error}") from error

    def _records(self, what: str, source: Any) -> Records:
        with self._reading(what):
            records = to_records(source() if callable(source) else source, self._names)
            x, width = self._fitting(records.x)
            return replace(records, x=x, y=self._labels(records.y, width))

    def _fitting(self, x: Inputs) -> tuple[Inputs, int]:
        """Finite inputs that the model accepts, no wider than it needs, and how many outputs it gives for each."""
        if all(weight.dtype != torch.float64 for weight in self._probe.parameters()):
            x = each(x, lambda part: part.float() if part.dtype == torch.float64 else part)
        for part in arguments(x):
            _check_finite(part, "input")
        rows = torch.cat([_telling(part) for part in arguments(x)]).unique()
        few = feed(self._probe, each(x, lambda part: part[rows]))
        shapes = ", ".join(f"{part.dtype} {list(part.shape[1:])}" for part in few)
        with torch.no_grad(), code.blamed(f"the model fails on records of {shapes}"):
            outputs = call(self._probe, few)
        if outputs.shape[:1] != few[0].shape[:1]:
            raise BadInput("the model should return one tensor with a row for each record.")
        return x, outputs[0].numel()

    def _labels(self, y: Tensor, width: int) -> Tensor:
        _check_finite(y, "label")
        binary = bool(((y == 0) | (y == 1)).all())
        if self._problem == "regression" or (self._problem == "auto" and y.is_floating_point() and not binary):
            if y[0].numel() != width:
                raise BadInput(
                    f"a record's label has {y[0].numel()} numbers, and the model gives {width}. If the labels are "
                    "classes, give each as one integer."
                )
            return y.float()
        if y[0].numel() != 1:
            raise BadInput(
                f"its labels have the shape {list(y.shape)}, and a record's class is one integer. Take the argmax of "
                'one-hot labels. To predict several numbers, say problem = "regression" under [task].'
            )
        y, classes = y.flatten().double(), max(2, width)
        if len(wrong := ((y != y.round()) | (y < 0) | (y >= classes)).nonzero()):
            raise BadInput(
                f"record {int(wrong[0])} has the label {float(y[wrong[0]]):g}, and the model has the classes 0 to "
                f'{classes - 1}. To predict a number, say problem = "regression" under [task].'
            )
        return y.long()


def _telling(part: Tensor) -> Tensor:
    """The rows to try a model on: the first two, and those with the extremes of what may index an embedding."""
    rows, flat = [torch.arange(min(2, len(part)))], part.reshape(len(part), -1)
    if part.dtype in (torch.int32, torch.int64) and part.numel():
        lows, highs = (flat, flat) if flat.shape[1] <= MAX_COLUMNS else flat.aminmax(dim=1, keepdim=True)
        rows += [lows.argmin(0), highs.argmax(0)]
    return torch.cat(rows)


def _check_finite(values: Tensor, what: str) -> None:
    if len(wrong := (~values.isfinite()).nonzero()[:1]):
        raise BadInput(f"record {int(wrong[0, 0])} has a missing or infinite {what}.")


def _like_outputs(loss: Callable[[Tensor, Tensor], Tensor], outputs: Tensor, y: Tensor) -> Tensor:
    """Torch's losses would broadcast (n, 1) against (n,), and want a single logit's classes as floats."""
    return loss(outputs, y.reshape(outputs.shape).to(outputs.dtype) if y.numel() == outputs.numel() else y)
