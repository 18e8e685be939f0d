"""A table of numbers and categories with a label column, in CSV, xlsx or Parquet."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from ...common.errors import BadInput
from ..recipe import Recipe
from ..records import Records
from ..tables.schema import Category, Number, Schema
from .task import Task

if TYPE_CHECKING:
    from ..tables.sheet import Sheet

HIDDEN = 64
DAMPING = 4  # Squared error curves more than cross-entropy, so its steps are this much shorter.


class Rescale(nn.Module):
    """A model's fixed last step. With the weight of the loss, it lets one learning rate suit every kind of label."""

    def __init__(self, centre: float, scale: float) -> None:
        super().__init__()
        self.centre, self.scale = centre, scale

    def forward(self, x: Tensor) -> Tensor:
        return self.centre + self.scale * x


def _mirrored(width: int) -> nn.Linear:
    """Units in opposite pairs, so that a ReLU passes the inputs on and the MLP learns as fast as the linear model."""
    layer, pairs = nn.Linear(width, HIDDEN), HIDDEN // 2
    half = nn.init.orthogonal_(torch.empty(pairs, width), gain=max(1, width / pairs) ** 0.5)
    layer.weight.detach().copy_(torch.cat([half, -half]))
    nn.init.zeros_(layer.bias)
    return layer


def _huber(scale: float, outputs: Tensor, y: Tensor) -> Tensor:
    """Squared error in the label's scales, and linear past two of them, so that one wild label does little harm."""
    errors = (outputs.reshape(y.shape) - y) / scale
    near = errors.clamp(-2, 2)
    return DAMPING * (near * (errors - near / 2)).mean()


def _cross_entropy(weight: float, outputs: Tensor, y: Tensor) -> Tensor:
    return weight * nn.functional.cross_entropy(outputs, y)


def _balance(label: Category) -> float:
    """From 1 for even classes to 0.08 for 2% positives, whose loss is that much flatter.

    Steps grow by its inverse root. Gradients shrink by its fourth root, so that clipping spares more of a positive's.
    """
    return min(1, max(0.02, 2 * sum(share * (1 - share) for share in label.shares.values())))


class Table(Task):
    """It loads the libraries that read tables only when it reads one."""

    def __init__(
        self,
        schema: Schema,
        model: str = "linear",
        validation: Path | None = None,
        test: Path | None = None,
        data: Sequence[Path] = (),
    ) -> None:
        self.schema, self.has_test = schema, test is not None
        self._model, self._validation, self._test, self._data = model, validation, test, data

    def model(self) -> nn.Module:
        """It starts by predicting the base rate. A random start would pay peers for undoing it."""
        label, width = self.schema.label, self.schema.width
        layers: list[nn.Module] = [_mirrored(width), nn.ReLU()] if self._model == "mlp" else []
        last = nn.Linear(HIDDEN if layers else width, len(self.schema.classes) or 1)
        nn.init.zeros_(last.weight)
        nn.init.zeros_(last.bias)
        if isinstance(label, Number):
            return nn.Sequential(*layers, last, Rescale(label.centre, label.scale / DAMPING))
        priors = torch.tensor(list(label.shares.values())).clamp(min=1e-9).log()
        gain = _balance(label) ** -0.75
        last.bias.detach().copy_((priors - priors.mean()) / gain)
        return nn.Sequential(*layers, last, Rescale(0, gain))

    def recipe(self) -> Recipe:
        label = self.schema.label
        if isinstance(label, Number):
            return Recipe(loss=partial(_huber, label.scale))
        return Recipe(loss=partial(_cross_entropy, _balance(label)))

    def sites(self) -> Sequence[Callable[[], Records]]:
        return [partial(self.read, path) for path in self._data]

    def validation(self) -> Records:
        if self._validation is None:
            raise BadInput("only the owner holds the validation file.")
        return self.read(self._validation)

    def test(self) -> Records:
        return self.validation() if self._test is None else self.read(self._test)

    def read(self, path: Path) -> Records:
        from ..tables import encoding

        schema = self.schema
        sheet = self._sheet(path, schema.label.name, *filter(None, [schema.person]))
        people = torch.from_numpy(encoding.people(sheet, schema.person)) if schema.person else None
        return Records(encoding.inputs(sheet, schema), encoding.labels(sheet, schema.label), people)

    def inputs(self, path: Path) -> Tensor:
        """For prediction: in the file's order, and with no need of a label."""
        from ..tables import encoding

        return encoding.inputs(self._sheet(path), self.schema)

    def notes(self, path: Path) -> list[str]:
        """How a file is read, for its holder alone."""
        from ..tables import encoding

        return encoding.notes(self._sheet(path), self.schema)

    def _sheet(self, path: Path, *more: str) -> "Sheet":
        from ..tables.files import read_sheet

        return read_sheet(path, [*more, *(column.name for column in self.schema.columns)])
