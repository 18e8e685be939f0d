"""The gradients of DP-SGD (Abadi et al., 2016), for each record or for each person (McMahan et al., 2018)."""

# pyright: reportPrivateImportUsage=false

import math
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

_DRAW = 2**19  # Starting a draw takes time, so a small model draws for several steps at once.


def private_gradients(
    model: nn.Module,
    records: Records,
    mechanism: Mechanism,
    randomness: Randomness,
    clip: float = 1.0,
    objective: Objective | None = None,
    steps: int = 1,
) -> Iterator[list[Tensor]]:
    """Endless noisy gradients at the model's current weights. Each costs one step of `mechanism`.

    `steps` is how many will be asked for, which saves time.
    """
    if not (units := size_of(records)):
        raise BadInput("There are no records to train on. Give the peer at least one.")
    expected = mechanism.rate * units  # Dividing by the batch's real size would reveal it.
    clipper, weights = Clipper(model, records, clip, objective or Objective()), trainable(model)
    sizes, device = [weight.numel() for weight in weights], weights[0].device
    generators = [torch.default_generator, *torch.cuda.default_generators]
    ahead, stream = math.ceil(steps / math.ceil(steps / max(1, _DRAW // sum(sizes)))), randomness.split()
    for draw in randomness.split().normals(ahead * sum(sizes), mechanism.noise * clip / expected, device):
        noises = zip(draw.view(ahead, -1).split(sizes, 1), weights, strict=True)
        for sums in map(list, zip(*(part.view(ahead, *w.shape).to(w.dtype) for part, w in noises), strict=True)):
            for generator in generators:  # Known dropout would tie a record to its place in the batch.
                generator.manual_seed(stream.seed())
            clipper.add_to(sums, stream.sample(units, mechanism.rate), 1 / expected)
            yield sums
