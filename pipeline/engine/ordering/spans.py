"""Sets of positions, as sorted rows of (start, stop)."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from shardline.sources.hashing import Numbers

Spans = Numbers
_NONE = np.empty((0, 2), np.int64)


def span(start: int, stop: int) -> Spans:
    """The positions from `start` up to `stop`."""
    return np.array([[start, stop]] if stop > start else [], np.int64).reshape(-1, 2)


def singles(positions: Numbers) -> Spans:
    """Just these positions."""
    return union([positions[:, None] + np.arange(2)])


def union(sets: Iterable[Spans]) -> Spans:
    """The positions that are in any of `sets`, in the fewest rows."""
    rows = np.concatenate([_NONE, *sets])
    rows = rows[rows[:, 1] > rows[:, 0]]
    if len(rows) < 2:
        return rows
    rows = rows[np.argsort(rows[:, 0], kind="stable")]
    reach = np.maximum.accumulate(rows[:, 1])
    gaps = np.flatnonzero(rows[1:, 0] > reach[:-1])
    merged = np.empty((len(gaps) + 1, 2), np.int64)
    merged[0, 0], merged[1:, 0], merged[:-1, 1], merged[-1, 1] = rows[0, 0], rows[gaps + 1, 0], reach[gaps], reach[-1]
    return merged


def complement(spans: Spans, size: int) -> Spans:
    """The positions below `size` that are not in `spans`."""
    return union([np.concatenate([[0], spans.ravel(), [size]]).reshape(-1, 2)])


def without(spans: Spans, others: Spans, size: int) -> Spans:
    """The positions below `size` that are in `spans`, and not in `others`."""
    return complement(union([complement(spans, size), others]), size)


def within(spans: Spans, start: int, stop: int) -> Spans:
    """The part of `spans` from `start` up to `stop`, counted from `start`."""
    return union([np.minimum(np.maximum(spans, start), stop) - start])


def measure(spans: Spans) -> int:
    """How many positions there are."""
    return int((spans[:, 1] - spans[:, 0]).sum())


def members(spans: Spans) -> Numbers:
    """Every position, row by row."""
    lengths = spans[:, 1] - spans[:, 0]
    before = np.cumsum(lengths) - lengths
    positions: Numbers = np.repeat(spans[:, 0] - before, lengths) + np.arange(lengths.sum())
    return positions
