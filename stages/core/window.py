"""Stages that rearrange one window of items at a time: shuffling, bucketing, packing."""

from __future__ import annotations

from collections import deque
from functools import partial

from shardline.stages.core.context import Context
from shardline.stages.core.flow import Chunk, Chunks, Flow, Mark, Position
from shardline.stages.core.items import Items

_PIECES, _LARGEST_PIECE = 8, 256


class Windows(Flow):
    """What `arrange` makes of each `size` items of `upstream`.

    A position is [upstream's before the window, the window's number, items given from it], so it is
    small whatever the size. The next window fills as fast as this one empties: reading is steady, and
    `size` items are held, not twice that.
    """

    def __init__(self, upstream: Flow, context: Context, size: int) -> None:
        self.upstream, self.context, self.size = upstream, context, size

    def arrange(self, window: Items, number: int) -> Items:
        """The items to give for a window. It must depend on nothing but its arguments and the context."""
        raise NotImplementedError

    def chunks(self, at: Position) -> Chunks:
        position, number, given = at or (None, 0, 0)
        heaps = self.context.runtime.feeds.heaps
        heaps.window = max(heaps.window, self.size * self.context.layout.lanes // self.context.layout.world_size)
        with self.upstream.open(position) as stream:
            start, coming = stream.mark, [stream.take(self.size)]
            while any(coming):
                pieces = _cut(self.arrange(Items.join(coming), number)[given:])
                next_start, coming, missing = stream.mark, [], self.size
                while pieces:
                    count = len(pieces[0])
                    yield Chunk(pieces.popleft(), partial(_after, start, number, given))
                    given += count
                    wanted = -(-missing // (len(pieces) + 1))
                    if more := stream.take(wanted):
                        coming.append(more)
                    missing -= wanted
                    if len(more) < wanted:
                        self.context.runtime.feeds.lend(self.context.lane, wanted - len(more))
                coming.append(stream.take(missing))
                start, number, given = next_start, number + 1, 0
                coming = [piece for piece in coming if piece]


def _cut(items: Items) -> deque[Items]:
    size = min(max(len(items) // _PIECES, 1), _LARGEST_PIECE)
    return deque(items[start : start + size] for start in range(0, len(items), size))


def _after(start: Mark, number: int, given: int, taken: int) -> Position:
    return [start(), number, given + taken]
