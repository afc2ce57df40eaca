"""Cuts sorted keys into groups: the arithmetic of buckets and of whole packing, streamed or planned."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from shardline.sources.hashing import Numbers
from shardline.stages import _fitting


class Groups(NamedTuple):
    """The `members` of one group after another, and how many each has."""

    members: Numbers
    sizes: Numbers

    def each(self) -> list[Numbers]:
        """The members of each group."""
        return np.split(self.members, np.cumsum(self.sizes)[:-1]) if len(self.sizes) else []

    def picked(self, numbers: Numbers) -> Groups:
        """The groups with these numbers, in that order."""
        sizes, starts = self.sizes[numbers], (np.cumsum(self.sizes) - self.sizes)[numbers]
        return Groups(self.members[np.repeat(starts - np.cumsum(sizes) + sizes, sizes) + np.arange(sizes.sum())], sizes)


def grouped(keys: Numbers, cut: Callable[[Numbers], Groups]) -> Groups:
    """What `cut` makes of the sorted keys, with the members numbered as they are in `keys`."""
    order = np.argsort(keys, kind="stable")
    members, sizes = cut(keys[order])
    return Groups(order[members], sizes)


def runs_of_equals(keys: Numbers, size_for: Callable[[int], int], drop_short: bool) -> Groups:
    """Groups of equal keys. A key's last one may be short."""
    starts = np.flatnonzero(np.diff(keys, prepend=keys[:1] - 1))
    counts = np.diff(starts, append=len(keys))
    full = np.array([size_for(key) for key in keys[starts].tolist()], np.int64)
    runs = -(-counts // full)
    sizes = np.repeat(full, runs)
    sizes[np.cumsum(runs) - 1] -= runs * full - counts
    groups = Groups(np.arange(len(keys)), sizes)
    return groups.picked(np.flatnonzero(sizes == np.repeat(full, runs))) if drop_short else groups


def successive(sizes: Numbers) -> Groups:
    """Groups of neighbours. `sizes` has for each item the size of a group that starts with it."""
    edges, size_at, count = [0], sizes.data, len(sizes)
    while edges[-1] < count:
        edges.append(edges[-1] + size_at[edges[-1]])
    return Groups(np.arange(count), np.diff(np.minimum(edges, count)))


def best_fit(sizes: Numbers, capacity: int) -> Groups:
    """Bins for items that come from the largest down. Each goes where it leaves the least room."""
    bins = sizes.astype(np.int64)
    _fitting.fit(bins, capacity)
    # NumPy sorts short integers in linear time.
    return Groups(np.argsort(bins.astype(np.min_scalar_type(len(bins))), kind="stable"), np.bincount(bins))
