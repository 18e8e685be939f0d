"""One weight's gradient for each of many records, in forms that are cheaper than writing them all out.

The first axis of every tensor here is the record's. Norms and sums are taken in float32 or better.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .kernels import multiplier
from .modules import wide

Arrange = Callable[[Tensor], Tensor]
"""Puts the last axis in the order of the weight's elements."""


@dataclass(slots=True)
class Dense:
    values: Tensor
    arrange: Arrange | None = None

    def merged(self, count: int) -> "Dense":
        """The sum of every `count` records in a row."""
        return replace(self, values=wide(self.values).unflatten(0, (-1, count)).sum(1))

    def take(self, rows: Tensor) -> "Dense":
        return replace(self, values=self.values[rows])

    def dense(self) -> Tensor:
        return self.arrange(self.values).flatten(1) if self.arrange else self.values

    def norms(self) -> Tensor:
        return _norms(self.values)

    def add_to(self, total: Tensor, factors: Tensor | float) -> None:
        """Adds every record's to a tensor of the weight's shape. Each has a factor, or one is for all."""
        if isinstance(factors, Tensor) and total.dim() == 1 and self.values.dtype == total.dtype:
            total.addmv_(self.values.T, factors)
        elif isinstance(factors, Tensor):
            _add(total, _product(factors[:, None], self.values), self.arrange)
        else:
            _add(total, self.values.sum(0), self.arrange, factors)


@dataclass(slots=True)
class Outer:
    """A linear layer's: an outer product, or a sum of them over a middle axis (Goodfellow, 2015; Li et al., 2022)."""

    left: Tensor
    right: Tensor
    arrange: Arrange | None = None

    def merged(self, count: int) -> "Outer":
        left, right = (side.reshape(len(side) // count, -1, side.shape[-1]) for side in (self.left, self.right))
        return Outer(left, right, self.arrange)

    def take(self, rows: Tensor) -> "Outer":
        return Outer(self.left[rows], self.right[rows], self.arrange)

    def written_out(self) -> Dense:
        sums = self.merged(1) if self.left.dim() == 2 else self
        return Dense(torch.bmm(sums.left.mT, sums.right).flatten(1), self.arrange)

    def dense(self) -> Tensor:
        return self.written_out().dense()

    def is_cheap(self) -> bool:
        if self.left.dim() == 2:
            return True
        (_, terms, rows), columns = self.left.shape, self.right.shape[2]
        return terms == 1 or terms**2 * (rows + columns) < 8 * rows * columns

    def norms(self) -> Tensor:
        ceilings = _norms(self.left).mul_(_norms(self.right))
        if ceilings.dim() == 1 or ceilings.shape[1] == 1:
            return ceilings.flatten()
        left, right, ceiling = wide(self.left), wide(self.right), ceilings.sum(1)
        # Where the terms cancel, rounding could hide a norm. The second term is above that error.
        return (((left @ left.mT) * (right @ right.mT)).sum((1, 2)).clamp_(min=0) + 2e-6 * ceiling.square()).sqrt()

    def add_to(self, total: Tensor, factors: Tensor | float) -> None:
        left, right = self.left, self.right
        if isinstance(factors, Tensor):
            left, factors = left * factors.view(-1, *[1] * (left.dim() - 1)), 1.0
        if left.dim() > 2:
            left, right = left.flatten(0, 1), right.flatten(0, 1)
        if self.arrange or right.dtype != total.dtype:
            _add(total, _product(left, right), self.arrange, factors)
        else:
            total.addmm_(left.T, right, alpha=factors)


@dataclass
class Rows:
    """Values that are added to some of a table's `count` rows: an embedding's."""

    index: Tensor
    values: Tensor
    count: int

    def merged(self, count: int) -> "Rows":
        index, values = (side.unflatten(0, (-1, count)).flatten(1, 2) for side in (self.index, self.values))
        return Rows(index, values, self.count)

    def take(self, rows: Tensor) -> "Rows":
        return Rows(self.index[rows], self.values[rows], self.count)

    def dense(self) -> Tensor:
        return self._added(self.index, self.count).flatten(1)

    def compact(self) -> "Rows":
        """The same with each row's values added up in one place, and zeros in its other places."""
        index, order = self.index.sort(1)
        first = torch.searchsorted(index, index)
        return Rows(index, self._added(torch.empty_like(first).scatter_(1, order, first), index.shape[1]), self.count)

    def norms(self) -> Tensor:
        """Of a compact one."""
        return torch.linalg.vector_norm(self.values, dim=(1, 2))

    def add_to(self, total: Tensor, factors: Tensor) -> None:
        total.index_add_(0, self.index.flatten(), (self.values * factors[:, None, None]).flatten(0, 1))

    def _added(self, places: Tensor, count: int) -> Tensor:
        values = wide(self.values)
        sums = values.new_zeros(len(values), count, values.shape[2])
        return sums.scatter_add_(1, places[..., None].expand_as(values), values)


Part = Dense | Outer | Rows


def combined(parts: Sequence[Part]) -> Part:
    """The sum over all of a weight's uses, in the cheapest form whose norms are right."""
    match parts:
        case [Rows() as part]:
            return part.compact()
        case [Dense() as part]:
            return part
        case [Outer() as part]:
            return part if part.is_cheap() else part.written_out()
    return Dense(sum((part.dense() for part in parts[1:]), parts[0].dense()))


def channels_first(shape: torch.Size) -> Arrange:
    """For a convolution's weight of this shape, from values with its input channels last."""
    return lambda values: values.unflatten(-1, (shape[0], *shape[2:], -1)).movedim(-1, 1 - len(shape))


def _add(total: Tensor, values: Tensor, arrange: Arrange | None, factor: float = 1.0) -> None:
    values = arrange(values.view(-1)) if arrange else values
    total.add_(values if values.shape == total.shape else values.reshape(total.shape), alpha=factor)


def _norms(values: Tensor) -> Tensor:
    return torch.linalg.vector_norm(values, dim=-1, dtype=None if values.dtype == torch.float64 else torch.float32)


def _product(left: Tensor, right: Tensor) -> Tensor:
    """`left.T @ right`, with no rounding to sixteen bits.

    Tensor cores multiply bfloat16 exactly and add in float32, and a float32 is the sum of three bfloat16.
    """
    if right.dtype != torch.bfloat16:
        multiplier(out := left.new_empty(left.shape[1], right.shape[1]), left.T, right.to(left.dtype))()
        return out
    pieces = left.new_empty(len(left), 3, left.shape[1], dtype=torch.bfloat16)
    for piece in pieces.unbind(1)[:2]:
        left = left - piece.copy_(left)
    pieces[:, 2] = left
    stacked = pieces.flatten(1).T
    sums = torch.mm(stacked, right, out_dtype=torch.float32) if right.is_cuda else stacked.float() @ right.float()
    return sums.unflatten(0, (3, -1)).sum(0)
