"""The sum of some records' gradients, or of some people's, each clipped."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from ..common.errors import BadInput
from ..learning.modules import feed, trainable
from ..learning.objective import Objective, default_slopes
from ..learning.parts import Dense, Part, combined
from ..learning.records import Records, arguments, each, moved
from ..learning.stack import Stack, stack_of
from .gradients import Batch, at_once, in_turn

log = logging.getLogger(__name__)

CPU_FLOATS = 2**26  # What one pass may keep. On a GPU, which processes share, it is a sixteenth of the memory.


class Clipper:
    """A unit is a record, or a person where the records name people. A person's gradient is the mean of their rows'."""

    def __init__(self, model: nn.Module, records: Records, clip: float, objective: Objective) -> None:
        if not 0 < clip < torch.inf:
            raise BadInput(f"The clip norm must be a positive number, and is {clip}.")
        self._model, self._records, self._clip, self._objective = model, records, clip, objective
        self._weights = trainable(model)
        self._device = device = self._weights[0].device
        self._room = (
            torch.cuda.get_device_properties(device).total_memory // 64 if device.type == "cuda" else CPU_FLOATS
        )
        self._size = sum(weight.numel() for weight in self._weights)
        self._floats = self._size + 200 * sum(part[:1].numel() for part in arguments(records.x))
        """For each record: a guess, until a pass has shown it."""
        self._method = at_once
        given = feed(model, each(records.x, lambda part: part[:0]))
        self._stack = None if objective.loss or objective.mixed else stack_of(model, given, apart=True)
        if self._stack:
            self._floats = self._room // self._stack.training_size if device.type == "cpu" else 2 * self._stack.floats
        if records.people is not None:
            (names, people), heard = records.people.unique(return_inverse=True), records.heard()
            self._order = heard[people[heard].argsort(stable=True)]
            self._counts = people[heard].bincount(minlength=len(names))
            self._starts = self._counts.cumsum(0) - self._counts

    def total(self, units: Tensor) -> list[Tensor]:
        self.add_to(sums := [torch.zeros_like(weight) for weight in self._weights], units, 1.0)
        return sums

    def add_to(self, totals: list[Tensor], units: Tensor, scale: float) -> None:
        """Adds, for each trainable weight, `scale` times the sum over these units. One that is not finite is zero."""
        sums = dict(zip(self._weights, totals, strict=True))
        for rows, shares in self._groups(units):
            while len(rows):
                passes = math.ceil(len(rows) / max(1, self._room // self._floats // rows.shape[1]))
                count = math.ceil(len(rows) / passes)
                try:
                    parts = self._parts(rows[:count], shares[:count])
                except Exception as error:
                    if isinstance(error, torch.OutOfMemoryError) and self._room > self._floats:
                        self._room = min(self._room, rows[:count].numel() * self._floats) // 2
                        continue
                    if self._method is in_turn:
                        raise
                    log.info("training one record at a time, which is slow, since vmap cannot run the model: %s", error)
                    self._method, self._floats, self._stack = in_turn, self._size, None
                    continue
                self._add_clipped(sums, parts, scale)
                rows, shares = rows[count:], shares[count:]

    def _groups(self, units: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Tables of rows and of their shares, with a line for each unit. Short lines are filled with shares of zero."""
        if self._records.people is None:
            units = units if self._records.muted is None else units[~self._records.muted[units]]
            yield units[:, None], torch.ones(len(units), 1)
            return
        units = units[self._counts[units] > 0]
        sizes = self._counts[units].log2().ceil()
        for size in sizes.unique():
            people = units[sizes == size, None]
            counts = self._counts[people]
            places = torch.arange(int(counts.max()))
            yield self._order[self._starts[people] + places % counts], (places < counts) / counts

    def _parts(self, rows: Tensor, shares: Tensor) -> dict[Tensor, Part]:
        width, fitting = rows.shape[1], max(1, self._room // self._floats)
        if len(rows) == 1 and width > fitting:  # One person whose rows take several passes.
            sums: dict[Tensor, Tensor] = {}
            for some, theirs in zip(rows.split(fitting, 1), shares.split(fitting, 1), strict=True):
                for weight, part in self._pass(some, theirs).items():
                    sums[weight] = part.dense() + sums.get(weight, 0)
            return {weight: Dense(total) for weight, total in sums.items()}
        return self._pass(rows, shares)

    def _pass(self, rows: Tensor, shares: Tensor) -> dict[Tensor, Part]:
        if self._stack:
            return _merged(self._stacked(self._stack, rows.flatten(), shares.flatten()), rows.shape[1])
        some = self._records.take(rows.flatten())
        batch = Batch(feed(self._model, some.x), moved(some.y, self._device), moved(shares.flatten(), self._device))
        uses, activations = self._method(self._model, self._objective, batch)
        parts = _merged(uses, rows.shape[1])
        written = sum(w.numel() for w, part in parts.items() if isinstance(part, Dense))
        self._floats = 1 + activations + written + sum(part[:1].numel() for part in batch.given)
        return parts

    @torch.no_grad()
    def _stacked(self, stack: Stack, rows: Tensor, shares: Tensor) -> Mapping[Tensor, Sequence[Part]]:
        program, (x,) = stack.program(rows.shape[0]), arguments(self._records.x)
        outputs = program.forward(x, moved(rows, x.device))
        slopes = default_slopes(outputs, moved(self._records.y.index_select(0, rows), self._device))
        if self._records.people is not None:
            slopes.movedim(0, -1).mul_(moved(shares, self._device))
        program.backward(slopes)
        return program.parts

    def _add_clipped(self, sums: dict[Tensor, Tensor], parts: dict[Tensor, Part], scale: float) -> None:
        if not parts:
            return
        norms = torch.linalg.vector_norm(torch.stack([part.norms() for part in parts.values()]), dim=0)
        if not math.isfinite(norms.max()):  # A factor of 0 would not do: 0 times NaN is NaN.
            finite = norms.isfinite()
            norms, parts = norms[finite], {weight: part.take(finite) for weight, part in parts.items()}
        factors = norms.clamp_(min=self._clip).reciprocal_().mul_(scale * self._clip)
        for weight, part in parts.items():
            part.add_to(sums[weight], factors)


def _merged(uses: Mapping[Tensor, Sequence[Part]], width: int) -> dict[Tensor, Part]:
    """One part for each weight, with a row for every `width` records."""
    return {w: combined([part.merged(width) for part in own] if width > 1 else own) for w, own in uses.items()}
