"""Bounds every update by the median norm, so that size alone buys nothing."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median

import torch

from .agreement import Agreement
from .state import Update


def clip(updates: Sequence[Update], agree: Agreement) -> list[Update]:
    norms = agree("an update's norm", (float(torch.linalg.vector_norm(u.change, dtype=torch.float64)) for u in updates))
    bound = median(norms)
    pairs = zip(updates, norms, strict=True)
    return [replace(u, change=u.change * (bound / norm)) if norm > bound else u for u, norm in pairs]
