"""ChaCha20 (Bernstein, 2008) on a GPU. Making a large model's noise on the CPU would take longer than its step."""

from collections.abc import Callable
from functools import cache

import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from torch import Tensor
from torch.cuda.jiterator import _create_multi_output_jit_fn

from ..common.errors import FedledgerError

_KERNEL = """template <typename T> void chacha(
    T block, T k0, T k1, T k2, T k3, T& o0, T& o1, T& o2, T& o3, T& o4, T& o5, T& o6, T& o7) {
  typedef unsigned long long Pair;
  Pair pairs[8] = {0x3320646e61707865ULL, 0x6b20657479622d32ULL,
    (Pair)k0, (Pair)k1, (Pair)k2, (Pair)k3, (Pair)block, 0};
  unsigned int s[16];
  #pragma unroll
  for (int i = 0; i < 16; i++) s[i] = (unsigned int)(pairs[i / 2] >> (32 * (i % 2)));
  #pragma unroll
  for (int i = 0; i < 80; i++) {
    const int a = i % 4, slant = i / 4 % 2;
    const int b = 4 + (a + slant) % 4, c = 8 + (a + 2 * slant) % 4, d = 12 + (a + 3 * slant) % 4;
    s[a] += s[b]; s[d] ^= s[a]; s[d] = s[d] << 16 | s[d] >> 16;
    s[c] += s[d]; s[b] ^= s[c]; s[b] = s[b] << 12 | s[b] >> 20;
    s[a] += s[b]; s[d] ^= s[a]; s[d] = s[d] << 8 | s[d] >> 24;
    s[c] += s[d]; s[b] ^= s[c]; s[b] = s[b] << 7 | s[b] >> 25;
  }
  #pragma unroll
  for (int i = 0; i < 8; i++) {
    const unsigned int low = s[2 * i] + (unsigned int)pairs[i], high = s[2 * i + 1] + (unsigned int)(pairs[i] >> 32);
    pairs[i] = (Pair)high << 32 | low;
  }
  o0 = pairs[0]; o1 = pairs[1]; o2 = pairs[2]; o3 = pairs[3];
  o4 = pairs[4]; o5 = pairs[5]; o6 = pairs[6]; o7 = pairs[7];
}"""


@cache
def _kernel(device: torch.device) -> Callable:
    """It is compiled on the spot, and a wrong stream would weaken the noise unseen. So it is tested first."""
    kernel, key, n = _create_multi_output_jit_fn(_KERNEL, num_outputs=8), bytes(range(224, 256)), 2**16
    expected = Cipher(algorithms.ChaCha20(key, bytes(16)), None).encryptor().update(bytes(4 * n))
    if _run(kernel, device, key, n).cpu().numpy().tobytes() != expected:
        raise FedledgerError("This GPU makes wrong random numbers. Set CUDA_VISIBLE_DEVICES= to train on the CPU.")
    return kernel


def _run(kernel: Callable, device: torch.device, key: bytes, n: int) -> Tensor:
    parts = torch.frombuffer(bytearray(key), dtype=torch.int64).to(device).split(1)
    return torch.stack(kernel(torch.arange(n // 16 + 2, device=device), *parts), 1).view(torch.int32).flatten()[:n]


def keystream_on(device: torch.device, key: bytes, n: int) -> Tensor:
    """The first `n` words of the stream for a 32-byte key and a nonce of zero, as int32."""
    return _run(_kernel(device), device, key, n)
