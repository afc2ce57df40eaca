"""Seeds and permutations made from integer arithmetic alone.

Stored checkpoints rest on these values, so they use no library's generator, whose stream may change.
The mixing function is SplitMix64's finaliser.
"""

from __future__ import annotations

import hashlib
import json
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline.sources import _mixing

Seeds = NDArray[np.uint64]
Numbers = NDArray[np.int64]

_MASK = (1 << 64) - 1
_STEP, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


@lru_cache(256)
def _number_of(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode("utf-8", "surrogateescape"), digest_size=8).digest(), "little")


def derive(*parts: int | str) -> int:
    """A 64-bit seed that depends on every part and on their order."""
    state = 0
    for part in parts:
        if isinstance(part, str):
            part = _number_of(part)
        state = (state + (int(part) + 1) * _STEP) & _MASK
        state = ((state ^ (state >> 30)) * _FIRST) & _MASK
        state = ((state ^ (state >> 27)) * _SECOND) & _MASK
        state ^= state >> 31
    return state


def spread(seed: int | Seeds, numbers: NDArray[Any] | int) -> Seeds:
    """One well-mixed seed for each number under one seed, or for each seed under one number."""
    if isinstance(numbers, int):
        state: Seeds = np.array(seed, np.uint64, order="C")
        _mixing.mix(state, 1, (numbers + 1) * _STEP & _MASK)
    elif isinstance(seed, int):
        state = numbers.astype(np.uint64, order="C")
        _mixing.mix(state, _STEP, (seed + _STEP) & _MASK)
    else:
        state = np.ascontiguousarray(numbers.astype(np.uint64) * np.uint64(_STEP) + np.asarray(seed, np.uint64))
        _mixing.mix(state, 1, _STEP)
    return state


def uniform(seeds: Seeds) -> NDArray[np.float64]:
    """A float in [0, 1) for each well-mixed seed."""
    return (seeds >> np.uint64(11)).astype(np.float64) * 2.0**-53


def permutation(count: int, seed: int) -> Numbers:
    """A uniform permutation of `range(count)`. `spread` is one-to-one, so the sort meets no ties."""
    return np.argsort(spread(seed, np.arange(count))).astype(np.int64, copy=False)


def digest(value: Any) -> str:
    """A short fingerprint of anything that JSON can hold."""
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=8).hexdigest()
