"""Sampling and noise that nobody can predict or replay."""

import hashlib
import math
import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes
from torch import Tensor

from ..common.errors import FedledgerError

_GRID = 2**24  # The sampling rate is a multiple of one over this.
_TAILS = 2**-10  # The share of normal values that is drawn again, finely.
_PLACES = 2.0 ** (-32 * np.arange(1, 17))  # Sixteen words make one fraction of 512 bits.
_BLOCK = 2**21  # Normal values under one key.
_THREADS = 8
_ZEROS = memoryview(bytes(4 * _BLOCK))  # Never written, so it takes no memory.

_Tails = tuple[Tensor, Tensor]
"""Where they lie, and their values."""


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

    def split(self) -> "Randomness":
        """An independent stream, whose key is drawn from this one."""
        return type(self)(self._words(8).tobytes())

    def sample(self, n: int, rate: float) -> Tensor:
        """A Poisson sample of the indices below `n`. The rate is rounded down to a multiple of 2^-24."""
        return torch.from_numpy((self._words(n) >> 8 < math.floor(rate * _GRID)).nonzero()[0])

    def seed(self) -> int:
        return int(self._words(2).view("<u8")[0])

    def normal(self, n: int, sigma: float = 1.0) -> Tensor:
        """Normal values. 24 bits would end at 5.4 sigma, so those beyond 3.3 get 512 bits and reach 26."""
        values, words = torch.empty(n), torch.empty(min(n, _BLOCK), dtype=torch.int32)
        for block in values.split(_BLOCK):
            tails = self.split()._draw(words[: len(block)])
            _shape(block.copy_(words[: len(block)]), tails, sigma)
        return values

    def normals(self, n: int, sigma: float, device: torch.device) -> Iterator[Tensor]:
        """Endless draws of `normal` on a device.

        For a GPU, threads draw the words a turn ahead, and they are copied while it works. It does the arithmetic.
        """
        while device.type == "cpu":
            yield self.normal(n, sigma)
        copier, read = torch.cuda.Stream(device), torch.cuda.Event()
        with ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1)) as pool:

            def start() -> tuple[Tensor, list[Future[_Tails]]]:
                words = torch.empty(n, dtype=torch.int32, pin_memory=True)
                return words, [pool.submit(self.split()._draw, block) for block in words.split(_BLOCK)]

            ahead = start()
            while True:
                (words, jobs), ahead = ahead, start()
                places, values = zip(*(job.result() for job in jobs), strict=True)
                tails = torch.cat([each + _BLOCK * block for block, each in enumerate(places)]), torch.cat(values)
                read.synchronize()  # Or draws could pile up in front of a busy GPU.
                with torch.cuda.stream(copier):
                    arrived = [part.pin_memory().to(device, non_blocking=True) for part in (words, *tails)]
                (worker := torch.cuda.current_stream(device)).wait_stream(copier)
                for part in arrived:
                    part.record_stream(worker)
                noise = _shape(arrived[0].float(), (arrived[1], arrived[2]), sigma)
                read.record(worker)
                yield noise

    def _draw(self, out: Tensor) -> _Tails:
        """Fills `out` with odd words, which lie evenly around zero, and draws again for the farthest of them."""
        self._fill(words := out.numpy())
        words |= 1
        far = (np.abs(words) > int((1 - _TAILS) * 2**31)).nonzero()[0]
        fractions = np.einsum("ij,j", self._words(len(far) * len(_PLACES)).reshape(-1, len(_PLACES)), _PLACES)
        tails = torch.special.ndtri(torch.from_numpy((fractions + _PLACES[-1] / 2) * (_TAILS / 2)))
        return torch.from_numpy(far), torch.from_numpy(np.copysign(tails.numpy(), words[far]).astype(np.float32))

    def _words(self, n: int) -> np.ndarray:
        self._fill(words := np.empty(n, "<u4"))
        return words

    def _fill(self, words: np.ndarray) -> None:
        if self._keyed is not None and os.getpid() != self._pid:
            raise FedledgerError("A keyed Randomness would repeat its noise in a forked process. Make a new one there.")
        stream, out = self._keyed or _keystream(os.urandom(32)), words.view(np.uint8).data
        for start in range(0, len(out), len(_ZEROS)):
            stream.update_into(_ZEROS[: len(out) - start], out[start:])


def _shape(words: Tensor, tails: _Tails, sigma: float) -> Tensor:
    """Words, as floats, become normal values in place."""
    return words.mul_(2.0**-31).erfinv_().mul_(sigma * math.sqrt(2)).index_copy_(0, tails[0], sigma * tails[1])
