"""What the rules that go by the updates' values alone have in common."""

from collections.abc import Iterator, Sequence

import numpy as np

from ..inputs import RoundInputs
from ..vectors import BLOCK, slices


def candidates(inputs: RoundInputs) -> list[int]:
    """The places of the updates that the payout has not turned down."""
    return [i for i, size in enumerate(inputs.sizes) if size]


def attackers(inputs: RoundInputs) -> int:
    """How many of the candidates to take for attackers. It is under half of them, however few they are."""
    count, stated = len(candidates(inputs)), inputs.plan.aggregation.attackers
    return count // 3 if stated is None else min(stated, (count - 1) // 2)


def blocks(inputs: RoundInputs) -> Iterator[np.ndarray]:
    """The candidates' updates as rows, a few columns at a time."""
    rows = [inputs.updates[i].vector for i in candidates(inputs)]
    return (np.stack([row[part].numpy() for row in rows]) for part in slices(len(rows[0]), BLOCK // len(rows)))


def for_all(inputs: RoundInputs, values: Sequence[float]) -> list[float]:
    """From a value for each candidate to one for each update."""
    found = dict(zip(candidates(inputs), values, strict=True))
    return [found.get(i, 0.0) for i in range(len(inputs.updates))]
