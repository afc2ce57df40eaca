"""The operator of every `WindowStage`."""

from __future__ import annotations

import time
from collections import deque
from functools import partial

from shardline.engine.operators.base import Input, Operator, as_check, common_seed, leave, own_seed
from shardline.engine.operators.reader import Reader
from shardline.engine.ordering.carry import Leftovers
from shardline.engine.ordering.spans import Spans, members, singles, span, union, within
from shardline.engine.planning.plan import Node
from shardline.engine.running.chunks import Chunk, Chunks, Mark, Position, agree, held, holding
from shardline.engine.running.faults import raising_for
from shardline.engine.running.watchdog import Busy
from shardline.stages.base.items import Items
from shardline.stages.base.randomness import Scope
from shardline.stages.base.stage import Composite, Reordering

_PIECES, _LARGEST_PIECE = 8, 256


class Windows(Operator):
    """A position is [upstream's before the window, the window's number, items given from it, a check of them all],
    as `holding` extends it.

    So it is small whatever the window's size. The next window fills as fast as this one empties: reading is
    steady, and one window is held, not two.
    """

    unit = "windows"

    def __init__(self, node: Node, reader: Reader, upstream: Input) -> None:
        super().__init__(node, reader, upstream(reader), keeps_count=isinstance(node.stage, Reordering))
        self._size = int(node.stage.window)
        # A user's stage may be a filter, and gets as long as any. A window that fills no batch is too small.
        self.patience = 100 if isinstance(node.stage, Composite) else max(self.patience // self._size, 100)

    def seek(self, taken: int) -> Position:
        number, given = divmod(taken, self._size)
        return [taken, number, 0] if taken == self.count else [number * self._size, number, given]

    def mark_delivered(self, taken: Spans) -> None:
        size = self._size
        delivered = [span(-(-start // size) * size, stop // size * size) for start, stop in taken.tolist()]
        for number in {edge // size for edge in taken.ravel().tolist() if edge % size}:
            start, count = number * size, min(size, (self.count or 0) - number * size)
            origins = self.node.stage.origins(count, self._seed(number))
            delivered.append(singles(start + origins[members(within(taken, start, start + count))]))
        self.upstream.mark_delivered(union(delivered))

    def _seed(self, number: int) -> int:
        """Copies of a sample lie at the same place in neighbouring lanes, and are to stay so."""
        node, reader = self.node, self.reader
        if node.placement.has_copies:
            return common_seed(node, reader, reader.loader_seed, reader.worker, number)
        return own_seed(node, reader, number)

    def inputs_at(self, at: Position) -> list[tuple[Operator, Position]]:
        return [(self.upstream, at and at[0])]

    def leave(self, at: Position, left: Leftovers) -> None:
        if not at or (self.countable and not at[2]):
            return super().leave(at, left)
        if self.countable:
            beyond = min(at[0] + self._size, self.count or 0)
            count: int | None = beyond - at[0] - at[2]
        else:
            _, count, beyond = held(at)
        self.leave_held(at, count, left)
        return leave(self.upstream, beyond, left)

    def held_at(self, at: Position) -> Items:
        (position, number, given, *saved), _, beyond = held(at)
        with self.upstream.open(position) as stream:
            window = stream.take(self._size)
            self._check_reach(stream.mark, beyond)
            return self._checked(window, number, saved)[0][given:]

    def _check_reach(self, reached: Mark, beyond: Position) -> None:
        """An absent source without a count gives holes for ever: too many, if the real one ended in the window."""
        if self.node.has_absent and not agree(reached(), beyond):
            raise self.changed(f"the open window of {self.node.stage!r}")

    def _checked(self, window: Items, number: int, saved: list[str]) -> tuple[Items, str]:
        """What the window becomes, and its check, which must be the one that was `saved`, if any."""
        # The holes of an absent source keep the others in their places, if nothing has been dropped before.
        keeps_places = isinstance(self.node.stage, Reordering) and self.node.keeps_absent_places
        if self.node.has_absent and not keeps_places:
            window = Chunk(window).without_holes().items
        arranged = self._arrange(window, number) if window else window
        check = as_check(arranged.digest())
        if saved and saved.pop() != check and not keeps_places:
            raise self.changed(f"the open window of {self.node.stage!r}")
        return arranged, check

    def _arrange(self, window: Items, number: int) -> Items:
        node, reader, stage, began = self.node, self.reader, self.node.stage, time.perf_counter()
        seed = self._seed(number)
        if reader.plan.dry:
            return Reordering.arrange(stage, window, seed)
        if not stage.runs_user_code:
            return stage.arrange(window, seed)  # type: ignore[no-any-return]
        scope = Scope(True, node.placement.limits, (reader.number, reader.readers))
        with scope.entered(), Busy(stage, lambda: window.labels), raising_for(stage, "a window that begins with "):
            scope.reseed(own_seed(node, reader, number, "divide"))
            scope.label, scope.item, scope.grouped = window.labels[0], window, True
            arranged: Items = stage.arrange(window, seed)
        counted = 0 if isinstance(stage, Composite) else len(arranged)
        reader.runtime.meters[node.number].add(counted, time.perf_counter() - began)
        return arranged

    def chunks(self, at: Position) -> Chunks:
        position, number, given, *saved = held(at)[0] if at else (None, 0, 0)
        reader, size, prefetcher = self.reader, self._size, self.reader.runtime.prefetcher
        prefetcher.heaps.window = max(prefetcher.heaps.window, size * reader.layout.lanes // reader.layout.world_size)
        with self.upstream.open(position) as stream:
            start, coming = stream.mark, [stream.take(size)]
            self._check_reach(stream.mark, held(at)[2] if at else None)
            while any(coming) or saved:
                arranged, check = self._checked(Items.join(coming), number, saved)
                if not arranged:
                    yield Chunk.empty(1)
                pieces, next_start, coming, missing = _cut(arranged[given:]), stream.mark, [], size
                after = partial(_after, start, next_start, number, check, len(arranged))
                del arranged
                while pieces:
                    count = len(pieces[0])
                    yield Chunk(pieces.popleft(), partial(after, given))
                    given += count
                    wanted = -(-missing // (len(pieces) + 1))
                    coming.append(stream.take(wanted))
                    missing -= wanted
                    if len(coming[-1]) < wanted:
                        prefetcher.lend(reader.lane, wanted - len(coming[-1]))
                coming = [piece for piece in (*coming, stream.take(missing)) if piece]
                start, number, given = next_start, number + 1, 0


def _cut(items: Items) -> deque[Items]:
    size = min(max(len(items) // _PIECES, 1), _LARGEST_PIECE)
    return deque(items[start : start + size] for start in range(0, len(items), size))


def _after(start: Mark, beyond: Mark, number: int, check: str, count: int, given: int, taken: int) -> Position:
    return holding([start(), number, given + taken, check], count - given - taken, beyond())
