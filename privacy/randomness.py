"""Sampling and noise that nobody can predict or replay."""

import hashlib
import math
import os

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes
from torch import Tensor

from ..common.errors import FedledgerError

_GRID = 2**24  # The most evenly spaced values that float32 holds in [0, 1).
_TAILS = 2**-10  # The share of normal values that is drawn again, finely.
_PLACES = 2.0 ** (-32 * np.arange(1, 17))  # Sixteen words make one fraction of 512 bits.


def _keystream(key: bytes) -> CipherContext:
    return Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()


class Randomness:
    """AES-256 in counter mode. Every draw has a new key from the OS, so a fork or a copy has no stream to repeat.

    A test or an experiment may give a `key`. That stream cannot be pickled, and refuses to run in a fork.
    """

    def __init__(self, key: bytes | int | None = None) -> None:
        key = str(key).encode() if isinstance(key, int) else key
        self._keyed = None if key is None else _keystream(hashlib.sha256(key).digest())
        self._pid = os.getpid()

    def uniform(self, n: int) -> Tensor:
        """Multiples of 2^-24 in [0, 1)."""
        return torch.from_numpy(np.multiply(self._words(n) >> 8, 1 / _GRID, dtype=np.float32))

    def sample(self, n: int, rate: float) -> Tensor:
        """A Poisson sample of the indices below `n`. The rate is rounded down to what `uniform` can resolve."""
        return (self.uniform(n) < math.floor(rate * _GRID) / _GRID).nonzero().flatten()

    def seed(self) -> int:
        return int(self._words(2).view("<u8")[0])

    def normal(self, n: int) -> Tensor:
        """Standard normal values. 24 bits would end at 5.4 sigma, so those beyond 3.3 get 512 bits and reach 26."""
        centred = self.uniform(n).sub_(0.5).mul_(2).add_(1 / _GRID)  # Exact, and symmetric in (-1, 1).
        far = torch.from_numpy(np.flatnonzero(np.abs(centred.numpy()) > 1 - _TAILS))
        words = torch.from_numpy(self._words(len(far) * len(_PLACES)).astype(np.float64))
        fractions = words.view(-1, len(_PLACES)) @ torch.from_numpy(_PLACES) + _PLACES[-1] / 2
        tails = torch.special.ndtri(fractions * (_TAILS / 2)).float().copysign_(centred[far])
        return centred.erfinv_().mul_(math.sqrt(2)).index_copy_(0, far, tails)

    def _words(self, n: int) -> np.ndarray:
        if self._keyed is not None and os.getpid() != self._pid:
            raise FedledgerError("A keyed Randomness would repeat its noise in a forked process. Make a new one there.")
        return np.frombuffer((self._keyed or _keystream(os.urandom(32))).update(bytes(4 * n)), "<u4")
