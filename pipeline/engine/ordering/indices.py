"""Orders of a dataset's indices, beyond those that shards have."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from shardline.engine.ordering.order import Order
from shardline.sources.hashing import Numbers, spread, uniform


class Wrapped(Order):
    """The first `size` positions of a sequence of `period`, which starts over at its end."""

    def __init__(self, size: int, period: int) -> None:
        self.size, self._period = size, period

    def at(self, positions: Numbers) -> Numbers:
        return positions % max(self._period, 1)


class Strided(Order):
    """`range(size)` so arranged that lane l, which is a contiguous stretch, holds l, l + lanes, and so on."""

    def __init__(self, size: int, lanes: int) -> None:
        self.size, self._lanes = size, lanes
        numbers = np.arange(lanes)
        self._starts = numbers * (size // lanes) + np.minimum(numbers, size % lanes)

    def at(self, positions: Numbers) -> Numbers:
        lane = np.searchsorted(self._starts, positions, "right") - 1
        numbers: Numbers = (positions - self._starts[lane]) * self._lanes + lane
        return numbers


class Draws(Order):
    """`size` draws with replacement, by the running sums of some weights.

    Each number is the index drawn plus a multiple of the number of weights. The multiple differs from draw
    to draw, so an index that comes twice gets two seeds, and is augmented in two ways.
    """

    def __init__(self, size: int, sums: NDArray[np.float64], seed: int) -> None:
        self.size, self._sums, self._seed = size, sums, seed

    def at(self, positions: Numbers) -> Numbers:
        count = len(self._sums)
        drawn = np.searchsorted(self._sums, uniform(spread(self._seed, positions)), "right")
        numbers: Numbers = drawn + positions % ((1 << 62) // count) * count
        return numbers
