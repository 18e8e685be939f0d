"""What anyone can send without data: the span of the first model, the global steps and the optimiser's momentum."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .vectors import BLOCK, SLICE, Vector, slices, stacked


class Span:
    """Of the first `length` values of the first model, of each step to the next model, and of the `others`."""

    def __init__(self, models: Sequence[Vector], others: Sequence[Vector], length: int) -> None:
        self._models, self._others, self._length = models, others, length

    def parts(self, vectors: Sequence[Vector]) -> Tensor:
        """For each vector, the multiple of each direction that explains it best."""
        count, rows = len(self._models) + len(self._others), BLOCK // min(SLICE, self._length)
        gram, products = (torch.zeros(size, count, dtype=torch.float64) for size in (count, len(vectors)))
        for part in slices(self._length):
            directions = self._directions(part)
            gram += directions @ directions.T
            for some in slices(len(vectors), rows):
                products[some] += stacked(vectors[some], part) @ directions.T
        sizes = gram.diag().sqrt().clamp(min=1e-12)
        inverse = torch.linalg.inv(gram / sizes / sizes[:, None] + 1e-4 * torch.eye(count))
        return ((products / sizes) @ inverse / sizes).float()

    def remove(self, rows: Tensor, parts: Tensor) -> Tensor:
        """Take these multiples of the directions from the rows, in place."""
        for part in slices(self._length):
            rows[:, part].addmm_(parts, self._directions(part), alpha=-1)
        return rows

    def _directions(self, part: slice) -> Tensor:
        models = [model[part] for model in self._models]
        directions = torch.empty(len(models) + len(self._others), len(models[0]))
        directions[0] = models[0]
        for row in range(1, len(models)):
            torch.sub(models[row], models[row - 1], out=directions[row])
        for row, other in enumerate(self._others, len(models)):
            directions[row] = other[part]
        return directions
