"""Noise that depends only on a seed and an image's number, for a whole batch at once.

This is Philox4x32-10 (Salmon et al. 2011) in integer tensor operations, so every device gives the
same bits. torch's own generators cannot do it: they take one seed a call, and 32 bits on a CPU.
"""

import hashlib
import math
from collections.abc import Sequence

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def philox(counter: Sequence[Tensor], key: int) -> Tensor:
    """Four 32-bit words in a last dimension, from four such words and a 64-bit key."""
    a, b, c, d = counter
    low_key, high_key = key & _WORD, key >> 32
    for _ in range(10):
        # The products wrap around in int64, which leaves their 64 bits right.
        first, second = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        a, b = ((second >> 32) ^ b ^ low_key) & _WORD, second & _WORD
        c, d = ((first >> 32) ^ d ^ high_key) & _WORD, first & _WORD
        low_key, high_key = (low_key + _KEY_STEPS[0]) & _WORD, (high_key + _KEY_STEPS[1]) & _WORD
    return torch.stack([a, b, c, d], dim=-1)


class ImageNoise:
    """Each call gives the next draw for every image in `numbers`."""

    def __init__(self, seed: int, numbers: Tensor) -> None:
        self._seed, self._numbers, self._draws = seed, numbers[:, None], 0

    def uniform(self, *shape: int) -> Tensor:
        """In (0, 1), with `shape` for each image."""
        size = math.prod(shape)
        blocks = torch.arange(math.ceil(size / 4), device=self._numbers.device)
        draw = torch.full_like(blocks, self._draws)
        self._draws += 1
        words = philox([blocks, draw, self._numbers & _WORD, self._numbers >> 32], self._seed)
        return ((words.flatten(1)[:, :size] >> 9) + 0.5).view(-1, *shape) / 2**23

    def normal(self, *shape: int) -> Tensor:
        return torch.special.ndtri(self.uniform(*shape))


def derive_seed(*parts: object) -> int:
    """A 63-bit seed for one purpose, unrelated to that of any other parts."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8]) >> 1
