"""Items travel in chunks, and their positions travel with them.

A position is plain JSON without objects, and says what has been taken from a stream. Every chunk can
tell the position after each of its items, so positions stay right through any amount of prefetch.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Generator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from shardline.sources.hashing import Numbers
from shardline.stages.base.items import Items

Position = Any
Mark = Callable[[], Position]
"""A position that is worked out only if someone asks."""
After = Callable[[int], Position]
"""The position once so many of a chunk's items are taken. It must not hold the items."""

END = "end"
NOTHING = Items.join([])


class Chunk(NamedTuple):
    """Some items and their positions. One without items says how much work was `fruitless`."""

    items: Items
    after: After = int
    fruitless: int = 0

    @staticmethod
    def empty(fruitless: int) -> Chunk:
        """The chunk of work that gave nothing."""
        return Chunk(NOTHING, int, fruitless)

    def under(self, number: int) -> Chunk:
        """The chunk with positions of the form [`number`, its own]."""
        after = self.after
        return Chunk(self.items, lambda taken: [number, after(taken)])

    def keeping(self, numbers: Numbers) -> Chunk:
        """The chunk with only the items at `numbers`, which ascend."""
        after = self.after
        return Chunk(self.items.pick(numbers), lambda taken: after(int(numbers[taken - 1]) + 1))

    @staticmethod
    def join(chunks: Sequence[Chunk]) -> Chunk:
        """Successive chunks of a stream as one."""
        if len(chunks) == 1:
            return chunks[0]
        afters, starts = [chunk.after for chunk in chunks], [0, *accumulate(len(chunk.items) for chunk in chunks)]

        def after(taken: int) -> Position:
            number = max(bisect_left(starts, taken) - 1, 0)
            return afters[number](taken - starts[number])

        return Chunk(Items.join([chunk.items for chunk in chunks]), after)


Chunks = Generator[Chunk, None, None]
