"""A permutation that is computed, not stored, so its size costs no memory."""

import numpy as np
from numpy.typing import NDArray

_ROUNDS = 6
_GOLDEN = 0x9E3779B97F4A7C15


def shuffled(places: NDArray[np.int64], size: int, *, key: int) -> NDArray[np.int64]:
    """What stands at `places` when range(size) is shuffled by `key`.

    A Feistel network permutes the next power of two, and repeats on what lands out of range.
    """
    bits = max(2, int(size - 1).bit_length())
    round_keys = _mix(np.array([(key + _GOLDEN * (n + 1)) % 2**64 for n in range(_ROUNDS)], "u8"))
    values = places.astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        values[pending] = _feistel(values[pending], bits, round_keys)
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)


def _feistel(
    values: NDArray[np.uint64], bits: int, round_keys: NDArray[np.uint64]
) -> NDArray[np.uint64]:
    left_bits, right_bits = bits // 2, bits - bits // 2
    left, right = values >> right_bits, values & (2**right_bits - 1)
    for round_key in round_keys:
        left, right = right, left ^ (_mix(right + round_key) >> (64 - left_bits))
        left_bits, right_bits = right_bits, left_bits
    return (left << right_bits) | right


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The multiply and shift steps of SplitMix64."""
    values = (values ^ (values >> 30)) * 0xBF58476D1CE4E5B9
    return (values ^ (values >> 27)) * 0x94D049BB133111EB
