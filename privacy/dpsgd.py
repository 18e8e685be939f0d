"""The gradients of DP-SGD (Abadi et al., 2016)."""

from collections.abc import Iterator

from torch import Tensor, nn

from ..common.errors import BadInput
from .accountant import Mechanism
from .clipping import clipped_sum
from .randomness import Randomness


def private_gradients(
    model: nn.Module, x: Tensor, y: Tensor, mechanism: Mechanism, randomness: Randomness, clip: float = 1.0
) -> Iterator[list[Tensor]]:
    """Endless noisy gradients at the model's current weights. Each costs one step of `mechanism`."""
    if not len(y):
        raise BadInput("There are no records to train on. Give the peer at least one.")
    expected = mechanism.rate * len(y)  # Dividing by the batch's real size would reveal it.
    sizes = [weight.numel() for weight in model.parameters()]
    while True:
        rows = randomness.sample(len(y), mechanism.rate)
        sums = clipped_sum(model, x.index_select(0, rows), y[rows], clip)
        noises = randomness.normal(sum(sizes)).split(sizes)
        yield [
            total.add_(noise.view(total.shape), alpha=mechanism.noise * clip).div_(expected)
            for total, noise in zip(sums, noises, strict=True)
        ]
