"""Dealing parts whose counts are unknown, so that every lane gets as many bytes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline.engine.ordering.dealing import Portion
from shardline.sources.hashing import Numbers


class Line:
    """Portions laid end to end, each as long as its weight. A lane gets a stretch, and shares those at its ends."""

    def __init__(self, portions: Sequence[Portion], weights: NDArray[np.float64]) -> None:
        scaled = weights * (2.0**40 / max(float(weights.sum()), 1e-9))
        self._portions = portions
        self._edges = np.concatenate([[0], np.cumsum(np.maximum(scaled.astype(np.int64), 1))])

    def stretch(self, index: int, among: int) -> list[Portion]:
        """The portions of lane number `index` of `among`."""
        edges, mine = self._edges, []
        start, stop = (int(edges[-1]) * number // among for number in (index, index + 1))
        for at in range(int(np.searchsorted(edges, start, "right")) - 1, int(np.searchsorted(edges, stop))):
            portion, first, length = self._portions[at], int(edges[at]), int(edges[at + 1] - edges[at])
            width = portion.high - portion.low
            low, high = (portion.low + width * min(max(edge - first, 0), length) // length for edge in (start, stop))
            mine += [portion._replace(low=low, high=high)] * (high > low)
        return mine


def as_ranges(numbers: Numbers) -> list[list[int]]:
    """Distinct numbers, in their order, as the arguments of a few calls of `range`."""
    ranges: list[list[int]] = []
    steps, at = np.diff(numbers), 0
    changes = np.append(np.flatnonzero(steps[1:] != steps[:-1]) + 1, len(steps))
    while at < len(numbers) - 1:
        last = int(changes[np.searchsorted(changes, at, "right")])
        ranges.append([int(numbers[at]), int(numbers[last] + steps[at]), int(steps[at])])
        at = last + 1
    return [*ranges, [int(numbers[-1]), int(numbers[-1]) + 1]] if at < len(numbers) else ranges


def from_ranges(ranges: Any) -> Numbers:
    """The inverse of `as_ranges`."""
    return np.concatenate([np.empty(0, np.int64), *(np.arange(*arguments) for arguments in ranges)])
