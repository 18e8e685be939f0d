"""What a user writes to bring a model and data. It is `fedledger.Task`."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from ...plan.section import suggest

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.optim import Optimizer


@dataclass(frozen=True)
class Site:
    """Which peer's data is wanted."""

    index: int
    """Counted from 0: its place in a local run, or from `join --shard`."""
    count: int
    path: Path | None = None
    """Its file or folder, from `[local] data` or `join --data`."""


@dataclass(frozen=True, kw_only=True)
class Task:
    """Data is (x, y) as tensors or arrays, or a `Dataset` of such pairs. Several inputs go before the label.

    Give it by functions, which only the member who owns it calls. On one machine, the data itself will do.
    """

    model: "Callable[[], nn.Module] | nn.Module"
    """It gives logits, or numbers for regression."""
    data: Callable[[Site], Any] | list[Any]
    """A peer's own."""
    validation: Any
    """The owner's, which aggregators score with."""
    test: Any = None
    loss: "Callable[[Tensor, Tensor], Tensor] | None" = None
    metrics: "Mapping[str, Callable[[Tensor, Tensor], Any]]" = field(default_factory=dict)
    """Each gives one number from all outputs and labels."""
    optimiser: "Callable[[Iterable[Tensor]], Optimizer] | None" = None
    client: Callable[[Site], Any] | None = None
    """A peer's Flower `NumPyClient`, which trains in place of fedledger, and without DP."""
    inputs: Callable[[Path], Any] | None = None
    """The model's inputs from a file without labels, for `predict`."""

    def __new__(cls, *_: Any, **parts: Any) -> Self:
        known = [part.name for part in fields(cls)]
        for name in parts.keys() - known:
            raise TypeError(f"a Task has no part {name!r}. {suggest(name, known)}")
        return super().__new__(cls)
