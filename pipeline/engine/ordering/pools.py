"""A shuffled order of windows that can be read in bounded memory.

The windows are cut into pieces of successive ones. The pieces are permuted and laid end to end, and that sequence is
cut into pools of equal size. A pool's frames are read together, and its windows are then permuted. The order is the
same on any layout, and it rests on every constant here.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from shardline.engine.ordering.episodes import Anchors
from shardline.engine.ordering.order import Blocks, Order, Runs
from shardline.engine.ordering.spans import members
from shardline.sources.catalog import Catalog
from shardline.sources.hashing import Numbers, derive, permutation, spread, uniform
from shardline.stages.frames import MixedWindows

# A pool is to have so many pieces. For fewer than the second number, frames are rather read more than once.
_PIECES, _ENOUGH_PIECES = 200, 128
_MOST_READS = 4
_PIECE_WINDOWS, _PIECE_BYTES = 32, 256 << 10
_SMALLEST_POOL = 4096
# Where parts are joined, a pool has about so many units, each of at least so many parts.
_UNITS, _PARTS_IN_UNIT = 8, 4
_ASSUMED_EPISODE = 512


class Pools(NamedTuple):
    """Pool p has the `size` windows that `pieces` lists from p times `size` on.

    Attributes:
        mixes: About how many pieces a pool has.
        strata: The windows of a pool are spread evenly by the stretch that they lie in: that stretch's length, or
            the numbers at which those stretches begin.
    """

    pieces: Order
    size: int
    mixes: float
    strata: int | Numbers
    seed: int

    def windows(self, pool: int) -> Numbers:
        """The numbers of a pool's windows, in their order."""
        positions = np.arange(pool * self.size, min((pool + 1) * self.size, self.pieces.size))
        return self.mixed(self.pieces.at(positions), derive(self.seed, "pool", pool))

    def mixed(self, windows: Numbers, seed: int) -> Numbers:
        """The windows in a random order in which those of one stratum lie far apart."""
        windows = windows[permutation(len(windows), seed)]
        strata = windows // self.strata if isinstance(self.strata, int) else self.strata.searchsorted(windows, "right")
        sizes = np.unique(strata, return_counts=True)[1]
        turns = members(np.stack([np.zeros_like(sizes), sizes], axis=1))
        times = (turns + uniform(spread(derive(seed, "times"), np.arange(len(turns))))) / np.repeat(sizes, sizes)
        return windows[np.argsort(strata, kind="stable")][np.argsort(times, kind="stable")]


def make_pools(stage: MixedWindows, catalog: Catalog, anchors: Anchors, knows_episodes: bool, seed: int) -> Pools:
    """An epoch's order. There must be a window."""
    stored, reach, step = catalog.sample_bytes, sum(stage.reach()), int(stage.step)
    # Numbers take several times the room as Python objects. Long values are mostly bytes, which do not.
    held = (800 + min(4 * stored, stored + 4096)) * min(step, reach + 1)
    most = max(stage.budget // held, 1)
    if catalog.block:
        return _of_blocks(anchors.size, most, reach // step, stored * step, seed)
    return _of_parts(anchors, np.unique(anchors.before(catalog.bounds)), knows_episodes, most, seed)


def _pool_size(total: int, wanted: int, most: int) -> int:
    """Near `wanted`, and such that the last pool is as large as the others."""
    return -(-total // max(round(total / wanted), -(-total // most)))


def _of_blocks(total: int, most: int, overlap: int, stored: int, seed: int) -> Pools:
    """Any frames can be read by themselves. A piece then costs the frames of `overlap` windows more than its own."""
    length = max(2 * overlap, min(_PIECE_WINDOWS, _PIECE_BYTES // max(stored, 1)))
    length = max(min(length, most // _ENOUGH_PIECES - overlap), -(-overlap // (_MOST_READS - 1)), 1)
    size = _pool_size(total, _PIECES * length, max(most // (length + overlap), 1) * length)
    return Pools(Blocks(total, length, seed), size, size / length, length, seed)


def _of_parts(anchors: Anchors, parts: Numbers, knows_episodes: bool, most: int, seed: int) -> Pools:
    """A part, such as a row group, is read from its start. So a pool takes much from each of a few.

    Where that would be too few episodes, a part is read in several sweeps, each of which takes a piece of every one.
    """
    total = anchors.size
    if knows_episodes:
        episodes = np.unique(anchors.bounds)
    else:
        episodes = np.concatenate([*map(np.arange, parts[:-1], parts[1:], [_ASSUMED_EPISODE] * len(parts)), [total]])
    # Where an episode goes on in the next part, its windows need both. Such parts are kept together, in a unit.
    apart = np.isin(parts, episodes if knows_episodes else [0, total])
    episode, part = _typical(episodes), _typical(parts)
    wanted = max(_PIECES * episode, _SMALLEST_POOL, part * (1 if apart.all() else _UNITS * _PARTS_IN_UNIT))
    size = _pool_size(total, wanted, most)
    unit = size // (_UNITS if episode * _ENOUGH_PIECES <= size * _MOST_READS else _ENOUGH_PIECES)
    units = parts[apart | (np.diff(parts // max(unit, 1), prepend=-1) > 0)]
    edges = np.union1d(episodes, units)
    sweeps = math.ceil(_ENOUGH_PIECES * _typical(edges) / size) if size < total else 1
    # A part that is larger than a pool is read several times anyway.
    sweeps = min(sweeps, max(_MOST_READS, part // size))
    pieces = _swept(edges, units, sweeps, seed)
    return Pools(pieces, size, size * sweeps / _typical(edges), episodes, seed)


def _typical(edges: Numbers) -> int:
    """The mean length of the stretch that a window lies in."""
    lengths = np.diff(edges)
    return int(np.dot(lengths.astype(object), lengths.astype(object)) // int(lengths.sum()))


def _swept(edges: Numbers, units: Numbers, sweeps: int, seed: int) -> Runs:
    """Each stretch between `edges` in a piece for each sweep. The sweeps of all units come in a random order."""
    starts, lengths, cuts = edges[:-1, None], np.diff(edges)[:, None], np.arange(sweeps + 1)
    cut = starts + lengths * cuts // sweeps
    rows = np.stack([cut[:, :-1], cut[:, 1:]], axis=2).reshape(-1, 2)
    first = (spread(derive(seed, "first"), starts) % np.uint64(sweeps)).astype(np.int64)
    sweep = (np.searchsorted(units, starts, "right") * sweeps + (first + cuts[:-1]) % sweeps).ravel()
    return Runs(rows[np.lexsort([spread(derive(seed, "pieces"), np.arange(len(rows))), spread(seed, sweep)])])
