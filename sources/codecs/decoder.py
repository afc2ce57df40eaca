"""The contract of a built-in decoder, which lets the engine run it on threads and a chunk at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline.sources.hashing import Seeds
from shardline.sources.limits import Limits

Allocate = Callable[[tuple[int, ...]], NDArray[np.uint8]]
"""Gives room in the batch for a chunk: a C-contiguous `uint8` array of shape (samples, *shape)."""


class Decoder:
    """Turns a field's bytes into a value. It is frozen, thread-safe, and draws only from its seed."""

    def decode(self, data: bytes, seed: int, limits: Limits) -> Any:
        """Decode one field, or raise an exception that says what is wrong with it."""
        raise NotImplementedError

    def decode_all(self, fields: Sequence[bytes], seeds: Seeds, limits: Limits, allocate: Allocate) -> list[Any]:
        """The same values as `decode` gives. If it raises, the engine finds the culprit with `decode`."""
        return [self.decode(data, seed, limits) for data, seed in zip(fields, seeds.tolist())]

    def __call__(self, data: bytes, seed: int = 0) -> Any:
        """Decode one field outside a pipeline."""
        return self.decode(data, seed, Limits())
