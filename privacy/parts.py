"""One weight's gradient for each of many records, in forms that are cheaper than writing them all out.

The first axis of every tensor here is the record's. Norms and sums are taken in float32 or better.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..learning.modules import wide


@dataclass
class Dense:
    values: Tensor
    arrange: Callable[[Tensor], Tensor] = lambda values: values
    """Puts the last axis in the order of the weight's elements."""

    def merged(self, count: int) -> "Dense":
        """The sum of every `count` records in a row."""
        return replace(self, values=wide(self.values).unflatten(0, (-1, count)).sum(1))

    def take(self, rows: Tensor) -> "Dense":
        return replace(self, values=self.values[rows])

    def dense(self) -> Tensor:
        return self.arrange(self.values).flatten(1)

    def norms(self) -> Tensor:
        return torch.linalg.vector_norm(self.values, dim=1, dtype=torch.promote_types(self.values.dtype, torch.float32))

    def total(self, factors: Tensor) -> Tensor:
        values = wide(self.values)
        return self.arrange(factors.to(values.dtype) @ values)


@dataclass
class Outer:
    """A sum of outer products over the second axis: a linear layer's (Goodfellow, 2015; Li et al., 2022)."""

    left: Tensor
    right: Tensor

    def merged(self, count: int) -> "Outer":
        return Outer(*(side.unflatten(0, (-1, count)).flatten(1, 2) for side in (self.left, self.right)))

    def take(self, rows: Tensor) -> "Outer":
        return Outer(self.left[rows], self.right[rows])

    def dense(self) -> Tensor:
        return (self.left.mT @ self.right).flatten(1)

    def is_cheap(self) -> bool:
        (_, terms, rows), columns = self.left.shape, self.right.shape[2]
        return terms == 1 or terms**2 * (rows + columns) < 8 * rows * columns

    def norms(self) -> Tensor:
        left, right = wide(self.left), wide(self.right)
        ceiling = (torch.linalg.vector_norm(left, dim=2) * torch.linalg.vector_norm(right, dim=2)).sum(1)
        if left.shape[1] == 1:
            return ceiling
        # Where the terms cancel, rounding could hide a norm. The second term is above that error.
        return (((left @ left.mT) * (right @ right.mT)).sum((1, 2)).clamp_(min=0) + 2e-6 * ceiling.square()).sqrt()

    def total(self, factors: Tensor) -> Tensor:
        left = wide(self.left)
        return (left * factors.to(left.dtype)[:, None, None]).flatten(0, 1).T @ wide(self.right).flatten(0, 1)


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

    def total(self, factors: Tensor) -> Tensor:
        values = (self.values * factors.to(self.values.dtype)[:, None, None]).flatten(0, 1)
        return values.new_zeros(self.count, values.shape[1]).index_add_(0, self.index.flatten(), values)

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
        case [Outer() as part] if part.is_cheap():
            return part
    return Dense(sum((part.dense() for part in parts[1:]), parts[0].dense()))
