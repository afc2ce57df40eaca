"""A lane of a source whose counts are known. Its position is the number of samples taken."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice, pairwise

import numpy as np

from shardline.sources.catalog import Run
from shardline.sources.errors import DataError
from shardline.sources.hashing import Numbers, spread
from shardline.stages.core.flow import Chunk, Chunks, Flow, Passing, Position
from shardline.stages.core.items import Items
from shardline.stages.core.turns import in_turn
from shardline.stages.planning.epoch import lane_range
from shardline.stages.planning.order import Blocks, Composed, Order, Runs
from shardline.stages.planning.spans import Spans, span
from shardline.stages.reading.reader import STRANDS, Reader

_PLANNED_AT_ONCE = 16384
_ANNOUNCED_AHEAD = 96
_LOST = object()


def counted_lane(reader: Reader, bounds: Numbers, order: Order, shuffled: bool) -> Flow:
    """The reader's samples of `order`."""
    context, block = reader.context, reader.catalog.block
    start, stop = lane_range(order.size, context)
    piece, salt = span(*context.piece(stop - start)), context.salt if shuffled else 0
    lane = Runs(span(start, stop))
    strands: list[Order]
    if block or not isinstance(order, Runs):
        salted = Composed(lane, Blocks(lane.size, block or 1, salt)) if salt else lane
        strands = [salted.select(piece)]
    else:
        lane = _by_part(order, bounds, start, stop)
        stretches = (lane.permuted(salt) if salt else lane).select(piece).rows
        width = max(min(STRANDS, len(stretches)), 1) if shuffled else 1
        strands = [Runs(stretches[number::width]) for number in range(width)]
    flow = in_turn([_Strand(reader, bounds, order, positions) for positions in strands])
    flow.total = order.size
    return flow


def _by_part(order: Runs, bounds: Numbers, start: int, stop: int) -> Runs:
    """The positions from `start` up to `stop`, in rows that each read forwards through one part."""
    runs = order.select(span(start, stop))
    parts = np.searchsorted(bounds, runs.rows[:, 0], "right")
    breaks = np.flatnonzero((parts[1:] != parts[:-1]) | (runs.rows[1:, 0] < runs.rows[:-1, 1])) + 1
    edges = start + np.concatenate([[0], runs.bounds[breaks], [runs.size]])
    return Runs(np.stack([edges[:-1], edges[1:]], axis=1))


class _Strand(Flow):
    """The samples at some positions of an order, one request after another."""

    countable = True

    def __init__(self, reader: Reader, bounds: Numbers, order: Order, positions: Order) -> None:
        self._reader, self._bounds, self._order, self._positions = reader, bounds, order, positions
        self.count = positions.size

    def retire(self, taken: Spans) -> None:
        if not isinstance(self._positions, Runs):
            return super().retire(taken)
        context = self._reader.context
        return context.past.add(context.name, context.generation, (self._order, self._positions.image(taken)))

    def _requests(self, start: int) -> Iterator[tuple[int, Numbers]]:
        """(part, rows) for everything from `start` on."""
        positions, stored = self._positions, self._reader.catalog.nbytes is not None
        if self._reader.catalog.block or not isinstance(positions, Runs):
            edges: Sequence[int] = range(start, positions.size + _PLANNED_AT_ONCE, _PLANNED_AT_ONCE)
        else:
            edges = [start, *positions.bounds[positions.bounds > start].tolist()]
        for first, beyond in pairwise(edges):
            numbers = self._order.at(positions.at(np.arange(first, min(beyond, positions.size))))
            if len(self._bounds) == 2 and not stored:
                yield 0, numbers
                continue
            parts = np.searchsorted(self._bounds, numbers, "right") - 1
            breaks = parts[1:] != parts[:-1]
            if stored:  # Rows that do not ascend would all be held, to be put in order.
                breaks |= numbers[1:] <= numbers[:-1]
            cuts = [0, *(np.flatnonzero(breaks) + 1).tolist(), len(numbers)]
            rows = numbers - self._bounds[parts]
            yield from ((int(parts[a]), rows[a:b]) for a, b in pairwise(cuts))

    def _announced(self, requests: Iterator[tuple[int, Numbers]]) -> Iterator[tuple[int, Numbers]]:
        coming: deque[tuple[int, Numbers]] = deque()
        most = _ANNOUNCED_AHEAD if self._reader.catalog.block and self._reader.catalog.nbytes else 1
        while True:
            for request in islice(requests, most - len(coming)):
                self._reader.catalog.expect(*request)
                coming.append(request)
            if not coming:
                return
            yield coming.popleft()

    def chunks(self, at: Position) -> Chunks:
        reader, context = self._reader, self._reader.context
        seed, requests = context.common_seed("samples", context.salt), self._requests(at or 0)
        if context.dry:
            for part, rows in requests:
                places = [(reader.catalog, part, row) for row in rows.tolist()]
                yield Chunk(Items(places, spread(seed, self._bounds[part] + rows), rows), int)
            return
        readings = reader.ahead(
            self._announced(requests), lambda request: reader.catalog.read(*request), lambda request: request[0]
        )
        with closing(readings):
            for (part, rows), runs in readings:
                seeds, given = spread(seed, self._bounds[part] + rows), 0
                for values, keys in self._whole(runs, len(rows)):
                    yield Chunk(Items(values, seeds[given : given + len(values)], reader.labels(part, keys)), int)
                    given += len(values)

    def _whole(self, runs: Iterator[Run], count: int) -> Iterator[tuple[list[object], list[object]]]:
        """`count` values and keys, whatever is lost. The last wait for the checks that end the reading."""
        last: tuple[list[object], list[object]] | None = None
        while True:
            try:
                run = next(runs, None)
            except DataError as error:
                self._reader.lose(error, max(count, 1))
                last = last or ([_LOST] * count, [""] * count)
                break
            if run is None:
                if count:
                    raise RuntimeError(f"{type(self._reader.catalog).__name__}.read was off by {count} samples.")
                break
            values, count = run.values, count - len(run.values)
            if self._reader.sound(values, run.damaged) is not None:
                values = [_LOST if isinstance(value, DataError) else value for value in values]
            if count:
                yield values, run.keys
            else:
                last = values, run.keys
        if last:
            yield last


class WithoutLost(Passing):
    """A counted lane, less the samples that `on_error` has skipped."""

    def __init__(self, upstream: Flow) -> None:
        super().__init__(upstream)
        self.like(Flow())

    def chunks(self, at: Position) -> Chunks:
        with self.upstream.open(at) as stream:
            while chunk := stream.pull():
                kept = np.flatnonzero([value is not _LOST for value in chunk.items.values])
                yield chunk.keeping(kept)
