"""Orders: lazy maps from a position in the epoch to a sample number.

None of them holds a number per sample, so an epoch of a billion samples is planned at once.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from shardline.engine.ordering.spans import Spans, members, union
from shardline.sources.hashing import Numbers, derive, permutation, spread, uniform

# Up to here a permutation is drawn whole, since a Feistel network on a few bits is far from uniform.
_DRAWN_WHOLE = 1 << 16
_ROUNDS = 4
_MOST_SWEEPS = 1 << 16


class Order:
    """A sequence of `size` numbers."""

    size: int

    def at(self, positions: Numbers) -> Numbers:
        """The numbers at `positions`."""
        raise NotImplementedError

    def select(self, spans: Spans) -> Order:
        """The sequence of the positions in `spans`, whose rows may come in any order."""
        return Composed(self, Runs(spans))


class Runs(Order):
    """Stretches of successive numbers, one after another. Rows are never merged."""

    def __init__(self, rows: Spans) -> None:
        self.rows = rows[rows[:, 1] > rows[:, 0]]
        self.bounds = np.zeros(len(self.rows) + 1, np.int64)
        (self.rows[:, 1] - self.rows[:, 0]).cumsum(out=self.bounds[1:])
        self.size = int(self.bounds[-1])

    def at(self, positions: Numbers) -> Numbers:
        row = np.searchsorted(self.bounds, positions, "right") - 1
        numbers: Numbers = self.rows[row, 0] + (positions - self.bounds[row])
        return numbers

    def select(self, spans: Spans) -> Runs:
        if len(self.rows) == 1:
            return Runs(spans + self.rows[0, 0])
        spans = spans[spans[:, 1] > spans[:, 0]]
        first = np.searchsorted(self.bounds, spans[:, 0], "right") - 1
        beyond = np.searchsorted(self.bounds, spans[:, 1], "left")
        row = members(np.stack([first, beyond], axis=1))
        asked = np.repeat(spans, beyond - first, axis=0)
        start, stop = np.maximum(asked[:, 0], self.bounds[row]), np.minimum(asked[:, 1], self.bounds[row + 1])
        return Runs(np.stack([start, stop], axis=1) + (self.rows[row, 0] - self.bounds[row])[:, None])

    def image(self, spans: Spans) -> Spans:
        """The set of numbers at the positions in `spans`."""
        return union([self.select(spans).rows])

    def permuted(self, seed: int) -> Runs:
        """The same rows in a random order."""
        return Runs(self.rows[permutation(len(self.rows), seed)])


class Permutation(Order):
    """A random permutation of `range(size)` in constant memory: a Feistel network with cycle walking."""

    def __init__(self, size: int, seed: int) -> None:
        self.size = size
        self._table = permutation(size, seed) if size <= _DRAWN_WHOLE else None
        self._keys = [derive(seed, number) for number in range(_ROUNDS)]

    def at(self, positions: Numbers) -> Numbers:
        if self._table is not None:
            return self._table[positions]
        numbers = self._scramble(positions)
        while len(outside := np.flatnonzero(numbers >= self.size)):
            numbers[outside] = self._scramble(numbers[outside])
        return numbers

    def _scramble(self, numbers: Numbers) -> Numbers:
        # One half is a power of two and the other is not, so the domain barely exceeds `size`.
        bits = self.size.bit_length() // 2
        height = -(-self.size >> bits)
        high, low = numbers >> bits, numbers & ((1 << bits) - 1)
        for first, second in zip(self._keys[::2], self._keys[1::2]):
            low ^= (spread(first, high) >> np.uint64(64 - bits)).view(np.int64)
            high += ((spread(second, low) >> np.uint64(33)).view(np.int64) * height) >> 31
            high -= (high >= height) * height
        return (high << bits) | low


class Blocks(Order):
    """`range(size)` cut into blocks of `block` numbers, which are permuted. The last may be short."""

    def __init__(self, size: int, block: int, seed: int) -> None:
        self.size, self._block = size, block
        self._whole = size // block
        self._permutation = Permutation(self._whole, seed)
        self._short_at = derive(seed, "short") % (self._whole + 1) * block

    def at(self, positions: Numbers) -> Numbers:
        if self._block == 1:
            return self._permutation.at(positions)
        short = self.size - self._whole * self._block
        beyond = positions >= self._short_at + short
        whole = beyond | (positions < self._short_at)
        numbers = positions - self._short_at + self._whole * self._block
        slot, inside = np.divmod((positions - beyond * short)[whole], self._block)
        numbers[whole] = self._permutation.at(slot) * self._block + inside
        return numbers


class Composed(Order):
    """The numbers of `outer` at the positions that `inner` lists."""

    def __init__(self, outer: Order, inner: Order) -> None:
        self.size, self._outer, self._inner = inner.size, outer, inner

    def at(self, positions: Numbers) -> Numbers:
        return self._outer.at(self._inner.at(positions))


class Joined(Order):
    """Several orders, one after another."""

    def __init__(self, orders: Sequence[Order]) -> None:
        self._orders = orders
        self._bounds = np.cumsum([0, *(order.size for order in orders)])
        self.size = int(self._bounds[-1])

    def at(self, positions: Numbers) -> Numbers:
        which = np.searchsorted(self._bounds, positions, "right") - 1
        numbers = np.empty_like(positions)
        for number in np.unique(which).tolist():
            chosen = which == number
            numbers[chosen] = self._orders[number].at(positions[chosen] - self._bounds[number])
        return numbers


class Shifted(Order):
    """The numbers of `order`, each `offset` higher."""

    def __init__(self, order: Order, offset: int) -> None:
        self.size, self._order, self._offset = order.size, order, offset

    def at(self, positions: Numbers) -> Numbers:
        return self._order.at(positions) + self._offset


class Copies(Order):
    """The first samples of `order`, each `copies` times, for `lanes` lanes that are contiguous stretches.

    Neighbouring lanes get the same block at the same time. Copy k of a sample has its number plus k times `total`.
    """

    def __init__(self, order: Order, total: int, copies: int, size: int, lanes: int, block: int) -> None:
        self.size, self._order, self._total, self._copies, self._lanes = size, order, total, copies, lanes
        self._block, self._rounds = block, size // lanes // block // copies * copies
        self._in_turn = Strided(size, lanes)

    def at(self, positions: Numbers) -> Numbers:
        lanes, block, copies, in_blocks = self._lanes, self._block, self._copies, self._rounds * self._block
        step, lane = np.divmod(self._in_turn.at(positions), lanes)
        # What is left after whole rounds of blocks goes sample by sample.
        whole = step < in_blocks
        slot, copy = np.divmod(np.where(whole, step // block, step - in_blocks) * lanes + lane, copies)
        own = np.where(whole, slot * block + step % block, slot + in_blocks * lanes // copies)
        numbers: Numbers = self._order.at(own) + copy * self._total
        return numbers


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
        drawn = np.searchsorted(self._sums, self._points(positions), "right")
        numbers: Numbers = drawn + positions % ((1 << 62) // count) * count
        return numbers

    def _points(self, positions: Numbers) -> NDArray[np.float64]:
        """Where each draw falls among the running sums."""
        return uniform(spread(self._seed, positions))


class SweptDraws(Draws):
    """Draws that go forwards through one part after another, for parts that can be read only from their start.

    A part that gets more draws than it has samples is swept several times. The sweeps are laid end to end in a random
    order, each as long as its share of the weight, and each draw falls in its own equal stretch of that.
    """

    def __init__(self, size: int, sums: NDArray[np.float64], seed: int, bounds: Numbers) -> None:
        super().__init__(size, sums, seed)
        edges = np.where(bounds > 0, sums[bounds - 1], 0)
        sweeps = np.ceil(np.diff(edges) * size / np.maximum(np.diff(bounds), size / _MOST_SWEEPS)).astype(np.int64)
        parts = np.repeat(np.arange(len(sweeps)), sweeps)[permutation(int(sweeps.sum()), derive(seed, "sweeps"))]
        self._low, self._high, self._sweeps = edges[parts], edges[parts + 1], sweeps[parts]
        self._starts = np.concatenate([[0], np.cumsum((self._high - self._low) / self._sweeps)[:-1]])

    def _points(self, positions: Numbers) -> NDArray[np.float64]:
        along = (positions + super()._points(positions)) / self.size
        sweep = np.searchsorted(self._starts, along, "right") - 1
        points: NDArray[np.float64] = self._low[sweep] + (along - self._starts[sweep]) * self._sweeps[sweep]
        return np.minimum(points, np.nextafter(self._high[sweep], 0))
