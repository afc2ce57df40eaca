"""A slice of a flow."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from shardline.stages.core.context import Context
from shardline.stages.core.flow import Chunk, Chunks, Flow, Position
from shardline.stages.planning.dealing import ENDLESS
from shardline.stages.planning.spans import Spans, measure, span, union


def passed_before(context: Context) -> int:
    """How many items a rank had taken from this stage's input under the epoch's earlier layouts."""
    return sum(max(records) for records in context.past.before(f"{context.name}:cut", context.generation))


class Cut(Flow):
    """Items `start` up to `stop` of `upstream`, in steps. A position is [upstream's, items seen]."""

    def __init__(self, upstream: Flow, context: Context, start: int, stop: int, step: int = 1) -> None:
        self._upstream, self._context = upstream, context
        self._start, self._stop, self._step = start, stop, step
        self.countable, self.even = upstream.countable, upstream.even
        if upstream.count is not None and upstream.total is not None:
            self.count = self._kept(upstream.count)
            least, longer = (ENDLESS, 0) if upstream.total >= ENDLESS else divmod(upstream.total, context.lanes)
            self.total = min(longer * self._kept(least + 1) + (context.lanes - longer) * self._kept(least), ENDLESS)

    def _kept(self, count: int) -> int:
        stop = min(count, self._stop)
        return ENDLESS if stop >= ENDLESS else len(range(self._start, stop, self._step))

    def seek(self, taken: int) -> Position:
        seen = min(self._start + taken * self._step, self._upstream.count or 0)
        return [seen, seen]

    def retire(self, taken: Spans) -> None:
        seen = union([span(0, self._start if len(taken) else 0), self._start + taken * self._step])
        seen = union([seen.clip(0, min(self._upstream.count or 0, self._stop))])
        self._context.past.add(f"{self._context.name}:cut", self._context.generation, measure(seen))
        self._upstream.retire(seen)

    def chunks(self, at: Position) -> Chunks:
        position, seen = at or (self.seek(0) if self.countable else (None, 0))
        with self._upstream.open(position) as stream:
            while seen < self._stop and (chunk := stream.pull(self._stop - seen)):
                first = self._start - seen if seen < self._start else (self._start - seen) % self._step
                if items := chunk.items[first :: self._step]:
                    yield Chunk(items, partial(_after, chunk.after, seen, first, self._step))
                seen += len(chunk.items)


def _after(after: Callable[[int], Position], seen: int, first: int, step: int, taken: int) -> Position:
    passed = first + (taken - 1) * step + 1
    return [after(passed), seen + passed]
