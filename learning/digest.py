"""One name for some tensors and texts."""

import hashlib
from collections.abc import Iterable

import torch
from torch import Tensor


def digest_of(parts: Iterable[Tensor | str | None]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(repr((part.shape, part.dtype) if isinstance(part, Tensor) else part).encode())
        if isinstance(part, Tensor):
            digest.update(part.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]
