"""How replicas whose sums differ in the last bits take the same branches.

Every number that comes from a reduction or from a maths library passes through `agree`. The proposer writes it
down. Everyone else checks it against their own, and goes on with the proposer's. What follows from agreed numbers
uses only operations that IEEE 754 defines exactly, in a fixed order, so it is bit-identical everywhere.
"""

from collections.abc import Iterable, Sequence

from ..common.errors import FedledgerError


class Mismatch(FedledgerError):
    """A result is not the one that its inputs give."""


class Agreement:
    """Proposes numbers, or with `proposed` follows them."""

    def __init__(self, tolerance: float, proposed: Sequence[float] | None = None) -> None:
        self._tolerance = tolerance
        self._proposed = proposed
        self.numbers: list[float] = []

    def __call__(self, what: str, values: Iterable[float], slack: float = 0.0) -> list[float]:
        """The agreed values. A proposed one may differ from ours by the relative tolerance plus `slack`."""
        start = len(self.numbers)
        for own in values:
            if self._proposed is None:
                self.numbers.append(float(f"{own:.7g}"))
                continue
            if len(self.numbers) == len(self._proposed):
                raise Mismatch(f"the record has no number for {what}")
            theirs = self._proposed[len(self.numbers)]
            if not abs(theirs - own) <= self._tolerance * abs(own) + slack:
                raise Mismatch(f"{what} is recorded as {theirs:.6g}, and recomputes to {own:.6g}")
            self.numbers.append(theirs)
        return self.numbers[start:]

    def one(self, what: str, value: float, slack: float = 0.0) -> float:
        return self(what, [value], slack)[0]
