"""Windows over the frames of shuffled episodes. `ordering/pools.py` has their order."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from shardline.engine.operators.base import Input, Stream, common_seed
from shardline.engine.operators.counted import NO_EPOCH
from shardline.engine.operators.frames import Stretches
from shardline.engine.operators.reader import Reader
from shardline.engine.ordering.carry import Leftovers
from shardline.engine.ordering.episodes import Anchors, Episodes, find_episodes
from shardline.engine.ordering.pools import Pools, make_pools
from shardline.engine.ordering.spans import members, span
from shardline.engine.planning.plan import Node
from shardline.engine.running.chunks import Chunk, Chunks, Position
from shardline.sources.errors import UsageError
from shardline.sources.hashing import Numbers, derive, permutation
from shardline.stages.base.items import Items, as_list, describe
from shardline.stages.columns import by_value
from shardline.stages.frames import AT_ONCE, MixedWindows

_FEW_EPISODES = 64


class MixedStretches(Stretches):
    """A reader takes a stretch of the order. The next pool is read as fast as this one's windows are given.

    A pool holds frames, which its windows share. A window is made only when it is given.
    """

    def __init__(self, node: Node, reader: Reader, frames: Input) -> None:
        self._frames, self._source = frames, next(node.walk())
        edition = self._source.edition
        self._catalog = reader.runtime.catalog(self._source.number, [edition] if edition else [])
        self._known = self._find_episodes(node.stage)
        edges = self._known.edges if self._known else self._catalog.bounds[[0, -1]]
        self._anchors = Anchors(node.stage, edges)
        super().__init__(node, reader, frames)

    def _find_episodes(self, stage: MixedWindows) -> Episodes | None:
        if not stage.needs_episodes(self._catalog):
            return None
        known = find_episodes(self._catalog, stage.episode)
        if known is None and not stage.keeps_count:
            raise UsageError(
                f"To shuffle windows with pad=False or a step, each episode's length must be known before anything is "
                f"read, and {self._source.stage!r} has no column {stage.episode!r} of numbers or text. Add one with "
                f".join(table, columns=[{stage.episode!r}]), or keep pad=True and step=1."
            )
        return known

    def _windows_in_all(self) -> int:
        return self._anchors.size

    def _rests_on(self, edition: Any) -> Any:
        return edition

    @cached_property
    def _pools(self) -> Pools:
        seed = common_seed(self.node, self.reader, "pools")
        return make_pools(self.node.stage, self._catalog, self._anchors, self._known is not None, seed)

    def leave(self, at: Position, left: Leftovers) -> None:
        left.obstacle = left.obstacle or NO_EPOCH * bool(self.reader.loader_seed)
        super().leave(at, left)

    def _own_frames(self, start: int) -> Iterator[Numbers]:
        """For each pool, the frames of the reader's windows in their order, from its window number `start` on."""
        mine, pools, seed = self._order.select(self._positions.rows), self._pools, self.reader.loader_seed
        rows, bounds = mine.rows, mine.bounds  # type: ignore[attr-defined]
        edges = np.arange(rows[0, 0] // pools.size + 1, (rows[-1, 1] - 1) // pools.size + 1) * pools.size
        row = np.searchsorted(rows[:, 0], edges, "right") - 1
        cuts = bounds[row] + np.minimum(edges, rows[row, 1]) - rows[row, 0]
        stretches = list(pairwise(np.unique([0, *cuts, mine.size]).tolist()))
        for number in permutation(len(stretches), seed).tolist() if seed else range(len(stretches)):
            first, stop = stretches[number]
            if start < stop - first:
                pool, places = np.divmod(mine.at(members(span(first, stop))), pools.size)
                windows = pools.windows(int(pool[0]))[places]
                windows = pools.mixed(windows, derive(seed, number)) if seed else windows
                yield self._anchors.frames(windows[start:])
            start = max(start - (stop - first), 0)

    def chunks(self, at: Position) -> Chunks:
        start, runtime, dry = at or 0, self.reader.runtime, self.reader.plan.dry
        if start >= self._positions.size:
            return
        runtime.reached[self._source.number] = "anywhere"
        if self._pools.size < self._anchors.size and self._pools.mixes < _FEW_EPISODES:
            runtime.warn_once(
                f"{self.node.stage!r} has room to mix only about {self._pools.mixes:.0f} episodes at once, so a batch "
                "has many windows of each. Raise mix_bytes, or leave out the large fields that you do not need."
            )

        def asks() -> Iterator[Numbers]:
            for frames in self._own_frames(start):
                yield np.sort(frames) if dry else members(self._anchors.needed(frames))

        due = deque[Items]()
        with self._frames(self._alone._replace(asks=asks)).open() as stream:
            for frames in self._own_frames(start):
                ascending, coming, missing = np.sort(frames), list[Items](), len(frames)
                to_give = len(due)
                try:
                    for held in [stream.take(missing)] if dry else self._held(stream, ascending):
                        coming.append(held)
                        missing -= len(held)
                        while len(due) * len(frames) > to_give * missing:
                            yield self._made(due.popleft())
                except Exception:
                    yield from map(self._made, due)  # They come before the frame that failed.
                    raise
                pool = Items.join(coming).pick(np.searchsorted(ascending, frames))
                due = deque(pool[first : first + AT_ONCE] for first in range(0, len(pool), AT_ONCE))
                del coming, pool, held
            while due:
                yield self._made(due.popleft())

    def _held(self, stream: Stream, anchors: Numbers) -> Iterator[Items]:
        """What `MixedWindows.window` needs for each of the frames `anchors`, which ascend."""
        stage = self.node.stage
        for first, stop in self._anchors.needed(anchors).tolist():
            for _, frames in self._episodes(stream, stop - first):
                self._check(frames, first)
                low, high = np.searchsorted(anchors, [first, first + len(frames)])
                if low < high:
                    yield stage.held(frames, anchors[low:high] - first)
                first += len(frames)

    def _check(self, frames: Items, first: int) -> None:
        """The frames of one episode, from number `first` on, must be of one episode in the column too."""
        if self._known is None:
            return
        episode = int(np.searchsorted(self._known.edges, first, "right")) - 1
        label, stage = as_list(frames.labels)[0], self.node.stage
        name = by_value(stage.episode_in(as_list(frames.values)[0], label))
        if name != self._known.names[episode] or first + len(frames) > self._known.edges[episode + 1]:
            raise UsageError(
                f"The episodes were planned from the column {stage.episode!r}, and a stage has changed that field at "
                f"or after {describe(label)}. Give the changed field another name, or change it after windows."
            )

    def _made(self, held: Items) -> Chunk:
        window = self.node.stage.window
        return Chunk(held if self.reader.plan.dry else held.holding([window(*each) for each in held.values]))
