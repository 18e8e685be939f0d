"""The gradients of DP-SGD (Abadi et al., 2016), for each record or for each person (McMahan et al., 2018)."""

# pyright: reportPrivateImportUsage=false

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ..common.errors import BadInput
from ..learning.modules import trainable
from ..learning.objective import Objective
from ..learning.records import Records, size_of
from .accountant import Mechanism
from .clipping import Clipper
from .randomness import Randomness

_DRAW = 2**13  # A smaller draw takes as long, so a small model draws for several steps at once.


def private_gradients(
    model: nn.Module,
    records: Records,
    mechanism: Mechanism,
    randomness: Randomness,
    clip: float = 1.0,
    objective: Objective | None = None,
) -> Iterator[list[Tensor]]:
    """Endless noisy gradients at the model's current weights. Each costs one step of `mechanism`."""
    if not (units := size_of(records)):
        raise BadInput("There are no records to train on. Give the peer at least one.")
    expected = mechanism.rate * units  # Dividing by the batch's real size would reveal it.
    clipper, weights = Clipper(model, records, clip, objective or Objective()), trainable(model)
    sizes, device = [weight.numel() for weight in weights], weights[0].device
    generators = [torch.default_generator, *torch.cuda.default_generators]
    ahead = max(1, min(32, _DRAW // sum(sizes)))
    while True:
        for noise in randomness.normal(ahead * sum(sizes)).to(device).view(ahead, -1):
            for generator in generators:  # Known dropout would tie a record to its place in the batch.
                generator.manual_seed(randomness.seed())
            sums = clipper.total(randomness.sample(units, mechanism.rate))
            noises = [part.view(total.shape) for part, total in zip(noise.split(sizes), sums, strict=True)]
            torch._foreach_add_(sums, noises, alpha=mechanism.noise * clip)
            torch._foreach_div_(sums, expected)
            yield sums
