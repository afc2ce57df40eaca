"""Finding rows by key, through sorted 128-bit hashes."""

from __future__ import annotations

from collections.abc import Iterable
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardline.sources.hashing import Numbers

Hashes = NDArray[np.uint64]
"""Of shape (keys, 2). Among a billion keys, two share a first half now and then, but never both halves."""


def hash_keys(keys: Iterable[Any]) -> Hashes:
    """The hash of each key. A number stands for its decimal string."""
    digests = bytearray()
    for key in keys:
        digests += blake2b(str(key).encode("utf-8", "surrogateescape"), digest_size=16).digest()
    return np.frombuffer(digests, "<u8").reshape(-1, 2)


class KeyIndex(NamedTuple):
    """The halves of some hashes in ascending order, and the row of each. The arrays may be mapped files."""

    first: NDArray[np.uint64]
    second: NDArray[np.uint64]
    rows: Numbers

    @staticmethod
    def of(hashes: Hashes) -> KeyIndex:
        """The index of `hashes`. Equal ones are neighbours, the lowest row first."""
        rows = np.argsort(hashes[:, 0])
        first = hashes[rows, 0]
        # Sorting by one column is several times faster, and leaves only a few ties to settle.
        ties = np.flatnonzero(first[1:] == first[:-1])
        tied = np.union1d(ties, ties + 1)
        rows[tied] = rows[tied][np.lexsort((rows[tied], hashes[rows[tied], 1], first[tied]))]
        return KeyIndex(first, hashes[rows, 1], rows.astype(np.int64, copy=False))

    def repeats(self) -> Numbers:
        """The places in the index that hold the same key as the place before."""
        return np.flatnonzero((self.first[1:] == self.first[:-1]) & (self.second[1:] == self.second[:-1])) + 1

    def find(self, hashes: Hashes) -> Numbers:
        """The lowest row of each hash, or -1."""
        found = np.full(len(hashes), -1, np.int64)
        sought, places = np.arange(len(hashes)), np.searchsorted(self.first, hashes[:, 0])
        while len(sought):
            near = places < len(self.first)
            near[near] = self.first[places[near]] == hashes[sought[near], 0]
            sought, places = sought[near], places[near]
            same = self.second[places] == hashes[sought, 1]
            found[sought[same]] = self.rows[places[same]]
            sought, places = sought[~same], places[~same] + 1
        return found
