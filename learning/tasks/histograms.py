"""Fixed features of grey images: histograms of the gradient's direction (after Dalal and Triggs, 2005).

Under DP a linear model on fixed features beats a network that must learn them (Tramèr and Boneh, 2021).
"""

import math

import torch
from torch import Tensor, nn

BINS, CELLS = 16, 7
SIZE = (BINS + 1) * CELLS**2
BRIGHTNESS = 0.3  # Its weight beside the directions.
FLATTENED = 30  # Whitening evens out about this many of the strongest components, and raises no faint one above them.
NORM = 16.0


def histograms(images: Tensor) -> Tensor:
    """For square images of one channel, from 0 to 1. Each row depends on its own image alone."""
    side = images.shape[-1]
    centres = (torch.arange(CELLS) + 0.5) * side / CELLS - 0.5
    windows = (1 - (torch.arange(side)[:, None] - centres).abs() * CELLS / side).clamp(min=0)
    windows /= windows.sum(0)
    cells = ((_maps(some) @ windows).mT @ windows for some in images.split(32))  # Few enough to stay in the cache.
    return torch.cat([each.flatten(1) for each in cells]).sqrt_()


def _maps(images: Tensor) -> Tensor:
    """Each pixel's gradient, shared between its two nearest directions, and then its brightness."""
    padded = nn.functional.pad(images.sqrt(), (1, 1, 1, 1))
    across, down = padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2], padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]
    strength, turn = torch.hypot(across, down).sqrt_(), torch.atan2(down, across) * (BINS / 2 / math.pi) + BINS
    upper, lower = turn.frac() * strength, turn.long()
    maps = images.new_zeros(len(images), BINS + 1, *images.shape[2:])
    maps[:, BINS:] = images * BRIGHTNESS
    return maps.scatter_(1, lower & (BINS - 1), strength - upper).scatter_(1, (lower + 1) & (BINS - 1), upper)


class Whitening:
    """Fitted to the validation set, never to a peer's data. One norm for all records makes the most of clipping."""

    def __init__(self, features: Tensor) -> None:
        self._centre = features.mean(0)
        centred = features - self._centre
        powers, axes = torch.linalg.eigh(centred.T @ centred)
        # Turning back to the features' own axes leaves out the eigenvectors' signs, which differ between machines.
        self._matrix = axes * (powers + powers[-FLATTENED]).rsqrt() @ axes.T

    def __call__(self, features: Tensor) -> Tensor:
        whitened = (features - self._centre) @ self._matrix
        return nn.functional.normalize(whitened, out=whitened).mul_(NORM)
