"""What a task may change about training."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch import Tensor, nn
from torch.optim import Optimizer

from .records import Records


@dataclass(frozen=True)
class Recipe:
    loss: Callable[[Tensor, Tensor], Tensor] | None = None
    """The mean loss of a batch, from outputs and labels. By default cross-entropy, or squared error for floats."""
    optimiser: Callable[[Iterable[Tensor]], Optimizer] | None = None
    """Takes the place of the plan's."""
    fit: Callable[[nn.Module, Records, int], None] | None = None
    """A training loop of the task's own, which trains the module on a peer's records in a round. It has no DP."""
