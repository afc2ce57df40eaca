"""A shuffle of any size, of which a task computes only its own part."""

from __future__ import annotations

import numpy as np

from shardline.sources.hashing import Numbers, derive, permutation, spread

_SORTED = 1 << 12  # up to so many samples, the whole permutation is made
_ROUNDS = 12


def shuffled(places: Numbers, count: int, seed: int) -> Numbers:
    """The samples at `places` in a shuffle of `range(count)`.

    A Feistel network permutes the next power of four. A number that lands beyond `count` goes through again.
    """
    if count <= _SORTED:
        return permutation(count, seed)[places]
    half = np.uint64(((count - 1).bit_length() + 1) // 2)
    mask, keys = np.uint64((1 << int(half)) - 1), [derive(seed, n) for n in range(_ROUNDS)]
    numbers, pending = places.astype(np.uint64), np.arange(len(places))
    while len(pending):
        left, right = numbers[pending] >> half, numbers[pending] & mask
        for key in keys:
            left, right = right, left ^ (spread(key, right) & mask)
        numbers[pending] = left << half | right
        pending = pending[numbers[pending] >= count]
    return numbers.astype(np.int64)
