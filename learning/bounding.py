"""Bounds every update by the median norm, so that size alone buys nothing."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median

import torch
from torch import Tensor

from .agreement import Agreement
from .state import Update


def clip(updates: Sequence[Update], trained: int, agree: Agreement) -> list[Update]:
    """Running statistics follow the first `trained` values. They have a scale of their own, and so a bound too."""
    parts = [_cut([update.change[:trained] for update in updates], agree)]
    if trained == len(updates[0].change):
        return [replace(update, change=change) for update, change in zip(updates, parts[0], strict=True)]
    parts.append(_cut([update.change[trained:] for update in updates], agree))
    return [replace(update, change=torch.cat(both)) for update, *both in zip(updates, *parts, strict=True)]


def _cut(changes: Sequence[Tensor], agree: Agreement) -> list[Tensor]:
    norms = agree("an update's norm", (float(torch.linalg.vector_norm(c, dtype=torch.float64)) for c in changes))
    bound = median(norms)
    return [change * (bound / norm) if norm > bound else change for change, norm in zip(changes, norms, strict=True)]
