"""A mixture whose weights are shares of the samples' sizes, such as their tokens."""

from __future__ import annotations

import heapq
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from shardline.engine.operators.base import Input, Operator, Stream, carry_key, own_seed
from shardline.engine.operators.reader import Reader
from shardline.engine.ordering.carry import Leftovers
from shardline.engine.ordering.dealing import ENDLESS
from shardline.engine.ordering.draws import WeightChanges, phases_of
from shardline.engine.planning.plan import Node
from shardline.engine.running.chunks import Chunk, Chunks, Mark, Position
from shardline.engine.running.faults import Fault
from shardline.engine.running.program import TASK_BYTES
from shardline.sources.errors import StateError, UsageError
from shardline.sources.hashing import spread, uniform
from shardline.stages.base.items import HOLE, Items, as_list
from shardline.stages.mixtures import Mix

_DRAWN_AT_ONCE = 128


class BySize(Operator):
    """Each source has a clock, which an item moves on by its size over the source's weight. The earliest goes next.

    So each lane's shares hold to within an item of each source. A position is [the size given, the clocks, each
    source's position].
    """

    def __init__(self, node: Node, reader: Reader, *sources: Input) -> None:
        super().__init__(node, reader)
        self._inputs = [source(reader._replace(rotation=reader.rotation + n)) for n, source in enumerate(sources)]
        self._drawn = reader.carry.facts.get(carry_key(node, reader), [0])[0] if reader.carry else 0
        index = reader.plan.mixture_index(node)
        self._changes = WeightChanges(node.stage, reader.notes, index, reader.lane, reader.path)
        unknown = np.full(len(sources), -1)
        self._phases = self._changes.phases(
            partial(phases_of, sizes=unknown, drawn=self._drawn, readers=reader.readers)
        )
        if node.promises.endless:
            self.count = self.total = ENDLESS

    def inputs_at(self, at: Position) -> list[tuple[Operator, Position]]:
        return list(zip(self._inputs, at[2] if at else [None] * len(self._inputs)))

    def leave(self, at: Position, left: Leftovers) -> None:
        drawn = self._drawn + (at[0] if at else 0) * self.reader.lanes
        left.records.append(["mix", carry_key(self.node, self.reader), [drawn, []]])
        super().leave(at, left)

    def chunks(self, at: Position) -> Chunks:
        mix, count, starts = self.node.stage, len(self._inputs), [*(start for start, _ in self._phases), ENDLESS]
        given, clocks = (at[0], list(at[1])) if at else (0, [0.0] * count)
        # An item is due at a random point of its own time, so that a rare source is right on average over lanes.
        leads = uniform(spread(own_seed(self.node, self.reader, "lead"), np.array(self.node.slots))).tolist()
        with ExitStack() as stack:
            streams = [stack.enter_context(each.open(position)) for each, position in self.inputs_at(at)]
            sources = [_Source(mix, stream) for stream in streams]
            while True:
                phase = bisect_right(starts, given) - 1
                weights = self._phases[phase][1].tolist()
                due = [
                    (clocks[n] + leads[n] * s.size / weights[n], n)
                    for n, s in enumerate(sources)
                    if weights[n] and s.peek()
                ]
                if not due or (mix.until == "first" and len(due) < sum(map(bool, weights))):
                    return
                heapq.heapify(due)
                before = given, list(clocks), [source.mark for source in sources]
                taken, room = list[_Taken](), TASK_BYTES * self.node.placement.share
                while len(taken) < _DRAWN_AT_ONCE and given < starts[phase + 1] and room > 0:
                    number = due[0][1]
                    source, size = sources[number], sources[number].size
                    given, clocks[number], room = (
                        given + size,
                        clocks[number] + size / weights[number],
                        room - source.nbytes,
                    )
                    taken.append((number, given, clocks[number], *source.take()))
                    if not source.ready:  # Reading on may wait or fail, so what there is goes first.
                        break
                    heapq.heapreplace(due, (clocks[number] + leads[number] * source.size / weights[number], number))
                self._changes.reach(given)
                after = partial(_after, before, [each[:3] for each in taken], [each[4] for each in taken])
                if given >= starts[phase + 1]:  # Under new weights, no source has a head start.
                    clocks = [0.0] * count
                    after = partial(_restarted, after, len(taken))
                yield Chunk(Items.of_rows([each[3] for each in taken]), after)
                del taken


_Taken = tuple[int, int, float, Any, Mark]


def _after(before: Any, draws: list[tuple[int, int, float]], marks: list[Mark], taken: int) -> Position:
    given, clocks, latest = before[0], list(before[1]), list(before[2])
    for (number, given, clock), mark in zip(draws[:taken], marks):  # noqa: B007
        clocks[number], latest[number] = clock, mark
    return [given, clocks, [mark() for mark in latest]]


def _restarted(after: Any, last: int, taken: int) -> Position:
    given, clocks, positions = after(taken)
    return [given, [0.0] * len(clocks) if taken == last else clocks, positions]


class _Source:
    """A stream whose next item can be looked at. `size` is that item's, once it is `ready`."""

    def __init__(self, mix: Mix, stream: Stream) -> None:
        self._mix, self._stream, self.mark = mix, stream, stream.mark
        self._rows: Iterator[Any] = iter(())
        self._row: Any = None
        self.size, self.nbytes, self.ready = 0, 0.0, False

    def peek(self) -> bool:
        """Whether there is a next item."""
        if not self.ready and (chunk := self._stream.pull()):
            marks = (partial(chunk.after, taken) for taken in range(1, len(chunk.items) + 1))
            self._rows = zip(self._sizes(chunk.items), chunk.items.rows(), marks)
            self.nbytes = chunk.items.nbytes / len(chunk.items)
            self._advance()
        return self.ready

    def take(self) -> tuple[Any, Mark]:
        """The next item as a row, and the position after it."""
        _, row, self.mark = self._row
        self._advance()
        return row, self.mark

    def _advance(self) -> None:
        self._row = next(self._rows, None)
        self.ready, self.size = self._row is not None, self._row[0] if self._row else 0

    def _sizes(self, items: Items) -> list[int]:
        sizes: list[int] = []
        try:
            for value in as_list(items.values):
                if value is HOLE:
                    raise StateError("The sizes of a source that is gone are not known.")
                sizes.append(self._mix.size_of(value))
        except (UsageError, StateError):
            raise
        except Exception as error:
            raise Fault(0, items.labels[len(sizes)], error).explain(self._mix, skippable=False) from error
        return sizes
