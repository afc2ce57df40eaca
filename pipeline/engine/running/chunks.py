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

    def without_holes(self) -> Chunk:
        """The chunk with only the items that are there."""
        return self.keeping(self.items.present()) if self.items.holes() else self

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

_HELD, _SAME = "held", "="


def holding(position: list[Any], count: int, beyond: Position) -> Position:
    """The position of an operator that holds `count` more items, made of its input up to `beyond`.

    `position` begins with that input's position before them. The two are much alike, so only the difference is kept.
    """
    return [*position, [_HELD, count, _difference(position[0], beyond)]]


def held(position: list[Any]) -> tuple[list[Any], int | None, Position]:
    """What was given to `holding`. The count is None in a position from before there was such a thing."""
    if _is_held(last := position[-1]):
        return position[:-1], last[1], _restored(position[0], last[2])
    return position, None, None


def bare(position: Position) -> Position:
    """A position without what `holding` added at any depth. It can still be opened."""
    return [bare(part) for part in position if not _is_held(part)] if isinstance(position, list) else position


def agree(one: Position, other: Position) -> bool:
    """Whether two positions are alike wherever both say more than that a stream is at its start or has ended."""
    if isinstance(one, list) and isinstance(other, list):
        return all(map(agree, one, other))
    return one == other or not (isinstance(one, int) and isinstance(other, int))


def _is_held(part: Any) -> bool:
    return isinstance(part, list) and len(part) == 3 and part[0] == _HELD


def _difference(old: Position, new: Position) -> Any:
    """`new`, with `_SAME` for each list that is as in `old`. Where `new` has such a mark already, it gets one more."""
    if isinstance(old, list) and isinstance(new, list):
        return _SAME if old == new else [*map(_difference, old, new), *new[len(old) :]]
    return _SAME + new if isinstance(old, list) and _is_mark(new) else new


def _restored(old: Position, difference: Any) -> Position:
    if isinstance(old, list) and isinstance(difference, list):
        return [*map(_restored, old, difference), *difference[len(old) :]]
    return difference[1:] or old if isinstance(old, list) and _is_mark(difference) else difference


def _is_mark(part: Any) -> bool:
    return isinstance(part, str) and part.startswith(_SAME)
