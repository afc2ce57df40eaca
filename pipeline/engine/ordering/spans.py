"""Sets of positions, as sorted rows of (start, stop)."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from shardline.sources.hashing import Numbers

Spans = Numbers


def span(start: int, stop: int) -> Spans:
    """The positions from `start` up to `stop`."""
    return np.array([[start, stop]] if stop > start else [], np.int64).reshape(-1, 2)


def singles(positions: Numbers) -> Spans:
    """Just these positions."""
    return union([np.stack([positions, positions + 1], axis=1)])


def union(sets: Iterable[Spans]) -> Spans:
    """The positions that are in any of `sets`, in the fewest rows."""
    rows = np.concatenate([span(0, 0), *sets])
    rows = rows[rows[:, 1] > rows[:, 0]]
    if not len(rows):
        return rows
    rows = rows[np.argsort(rows[:, 0], kind="stable")]
    reach = np.maximum.accumulate(rows[:, 1])
    opens = np.concatenate([[True], rows[1:, 0] > reach[:-1]])
    return np.stack([rows[opens, 0], reach[np.roll(opens, -1)]], axis=1)


def complement(spans: Spans, size: int) -> Spans:
    """The positions below `size` that are not in `spans`."""
    return union([np.concatenate([[0], spans.ravel(), [size]]).reshape(-1, 2)])


def without(spans: Spans, others: Spans, size: int) -> Spans:
    """The positions below `size` that are in `spans`, and not in `others`."""
    return complement(union([complement(spans, size), others]), size)


def within(spans: Spans, start: int, stop: int) -> Spans:
    """The part of `spans` from `start` up to `stop`, counted from `start`."""
    return union([np.clip(spans, start, stop) - start])


def measure(spans: Spans) -> int:
    """How many positions there are."""
    return int((spans[:, 1] - spans[:, 0]).sum())


def members(spans: Spans) -> Numbers:
    """Every position, row by row."""
    lengths = spans[:, 1] - spans[:, 0]
    before = np.cumsum(lengths) - lengths
    positions: Numbers = np.repeat(spans[:, 0] - before, lengths) + np.arange(lengths.sum())
    return positions
