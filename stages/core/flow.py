"""A flow is a stage bound to one reader and one epoch. A stream is a flow opened at a position.

A position is plain JSON without objects, and says what has been taken from a stream. Every chunk can
tell the position after each of its items, so positions stay right through any amount of prefetch.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Generator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

from shardline.sources.errors import StateError
from shardline.sources.hashing import Numbers
from shardline.stages.core.items import Items
from shardline.stages.planning.dealing import ENDLESS
from shardline.stages.planning.spans import Spans

Position = Any
Mark = Callable[[], Position]
"""A position that is worked out only if someone asks."""

END = "end"
_NOTHING = Items.join([])


class Chunk(NamedTuple):
    """Some items, and `after(n)`: the position once the first n are taken. It must not hold the items."""

    items: Items
    after: Callable[[int], Position]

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


class Flow:
    """What one reader gets from a stage in one epoch. Making one reads no sample.

    Attributes:
        count: The items that this reader gets, if known; `ENDLESS` if they never end.
        total: The same over all readers. They are dealt in turn: `count == context.share(total)`.
        countable: Whether a position follows from the number of items taken. It then *is* that number.
        even: Whether all ranks end together although `count` is unknown.
    """

    count: int | None = None
    total: int | None = None
    countable: bool = False
    even: bool = False

    def chunks(self, at: Position) -> Chunks:
        """Yield everything after `at`, which is None at the start."""
        raise NotImplementedError

    def seek(self, taken: int) -> Position:
        """For a countable flow: what `chunks` needs in order to go on after `taken` items."""
        return taken

    def retire(self, taken: Spans) -> None:
        """For a countable flow: tell the context's `Past` that these items were delivered."""
        raise StateError(
            f"{type(self).__name__} cannot hand the rest of an epoch to other readers. "
            "Resume with the world size, lanes and batch size that the state was saved with."
        )

    def open(self, at: Position = None) -> Stream:
        """A stream of everything after `at`."""
        return Stream(self, at)

    def like(self, other: Flow) -> None:
        """Take the counts of `other`, for a flow that gives one item for each of its items."""
        self.count, self.total, self.countable, self.even = (
            other.count,
            other.total,
            other.countable,
            other.even,
        )

    @property
    def length(self) -> int | None:
        """`count`, if it is known and finite."""
        return None if self.count is None or self.count >= ENDLESS else self.count


class Stream:
    """Takes items from a flow and knows its position. Use it in a `with` block."""

    def __init__(self, flow: Flow, at: Position) -> None:
        self._countable = flow.countable
        self._passed: int = (at or 0) if flow.countable else 0
        self._chunks: Chunks | None = None
        if flow.countable:
            at = self._passed
            self._chunks = flow.chunks(flow.seek(at) if at else None)
        elif at != END:
            self._chunks = flow.chunks(at)
        self._items = _NOTHING
        self._taken = 0
        self._after: Callable[[int], Position] = lambda _: at
        self.mark: Mark = lambda: at
        """The position after what has been taken so far."""

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the flow and release what it holds."""
        chunks, self._chunks, self._items, self._taken = self._chunks, None, _NOTHING, 0
        if chunks is not None:
            chunks.close()

    @property
    def buffered(self) -> int:
        """How many items `pull` can give without any work."""
        return len(self._items) - self._taken

    def ready(self) -> int:
        """`buffered`, after waiting for at least one item. 0 at the end."""
        while self._taken == len(self._items) and self._chunks is not None:
            self._passed += self._taken
            self._items, self._taken = _NOTHING, 0
            chunk = next(self._chunks, None)
            if chunk is None:
                self.close()
                if not self._countable:
                    self.mark = lambda: END
            else:
                self._items, self._taken = chunk.items, 0
                self._after = self._passed.__add__ if self._countable else chunk.after
        return self.buffered

    def pull(self, most: int = ENDLESS) -> Chunk | None:
        """At least one item and at most `most`, or None at the end. Its `after` also takes 0."""
        count = min(self.ready(), most)
        if not count:
            return None
        before, after, start = self.mark, self._after, self._taken
        self._taken += count
        self.mark = partial(after, self._taken)
        items = self._items if count == len(self._items) else self._items[start : self._taken]
        return Chunk(items, lambda taken: after(start + taken) if taken else before())

    def take(self, count: int) -> Items:
        """Exactly `count` items, or all that are left."""
        pieces = []
        while count > 0 and (chunk := self.pull(count)):
            pieces.append(chunk.items)
            count -= len(chunk.items)
        return Items.join(pieces)

    def skip(self, count: int) -> int:
        """Pass over up to `count` items, and say how many there were."""
        left = count
        while left > 0 and (chunk := self.pull(left)):
            left -= len(chunk.items)
        return count - left

    def rest(self) -> Chunks:
        """Every chunk that is left. The stream is closed with the generator."""
        with self:
            while chunk := self.pull():
                yield chunk


class Passing(Flow):
    """A flow that gives one item for each item of `upstream`, and so shares its positions."""

    def __init__(self, upstream: Flow) -> None:
        self.upstream = upstream
        self.like(upstream)

    def chunks(self, at: Position) -> Chunks:
        return self.upstream.open(at).rest()

    def retire(self, taken: Spans) -> None:
        self.upstream.retire(taken)
