"""A lane of a source whose counts are known. Its position is the number of samples taken."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice, pairwise

import numpy as np

from shardline.engine.operators.base import Operator, common_seed, history_key
from shardline.engine.operators.lanes import in_turn
from shardline.engine.operators.parts import INTERLEAVED, Parts
from shardline.engine.ordering.epoch import lane_range, order_samples
from shardline.engine.ordering.order import Blocks, Composed, Draws, Order, Runs, Strided, Wrapped
from shardline.engine.ordering.spans import Spans, span
from shardline.engine.running.chunks import Chunk, Chunks, Position
from shardline.sources.catalog import Run
from shardline.sources.errors import DataError, StateError
from shardline.sources.hashing import Numbers, spread
from shardline.stages.base.items import HOLE, Items
from shardline.stages.inputs.indices import Indices, Weighted

_PLANNED_AT_ONCE = 16384
_ANNOUNCED_AHEAD = 96


def counted_lane(parts: Parts) -> Operator:
    """The reader's samples of what is left of the epoch's order."""
    node, reader, block = parts.node, parts.reader, parts.catalog.block
    bounds = np.concatenate([[0], np.cumsum(parts.catalog.counts)]).astype(np.int64)  # type: ignore[arg-type]
    order = reader.history.remaining(history_key(node, reader), lambda: whole_order(parts, bounds))
    start, stop = lane_range(order.size, reader.layout, reader.lane, reader.lanes, reader.rotation)
    piece, seed = span(*reader.piece(stop - start)), reader.loader_seed if parts.shuffled else 0
    if (block and parts.shuffled) or isinstance(parts.catalog, Weighted):
        reader.runtime.reached[node.number] = "anywhere"
    sequences: list[Order]
    if block or not isinstance(order, Runs):
        lane = Runs(span(start, stop))
        sequences = [(Composed(lane, Blocks(lane.size, block or 1, seed)) if seed else lane).select(piece)]
    else:
        lane = _by_part(order, bounds, start, stop)
        stretches = (lane.permuted(seed) if seed else lane).select(piece).rows
        width = max(min(INTERLEAVED, len(stretches)), 1) if parts.shuffled else 1
        sequences = [Runs(stretches[number::width]) for number in range(width)]
    operator = in_turn(node, reader, [_Positions(parts, bounds, order, positions) for positions in sequences])
    operator.total = order.size
    return operator


def whole_order(parts: Parts, bounds: Numbers) -> Order:
    """The sample numbers of a whole epoch."""
    catalog, reader, source = parts.catalog, parts.reader, parts.node.stage
    order = order_samples(bounds, catalog.block, reader.layout, *parts.seeds)
    if not isinstance(source, Indices):
        return order
    if isinstance(catalog, Weighted):
        order = Draws(
            catalog.describe()["draws"], catalog.sums, common_seed(parts.node, reader, "draws", reader.loader_seed)
        )
    if (left := order.size % reader.lanes) and (source.drop_last or source.pad):
        order = Composed(order, Wrapped(order.size - left + source.pad * reader.lanes, order.size))
    return Composed(order, Strided(order.size, reader.lanes)) if source.share == "strided" else order


def _by_part(order: Runs, bounds: Numbers, start: int, stop: int) -> Runs:
    """The positions from `start` up to `stop`, in rows that each read forwards through one part."""
    runs = order.select(span(start, stop))
    parts = np.searchsorted(bounds, runs.rows[:, 0], "right")
    breaks = np.flatnonzero((parts[1:] != parts[:-1]) | (runs.rows[1:, 0] < runs.rows[:-1, 1])) + 1
    edges = start + np.concatenate([[0], runs.bounds[breaks], [runs.size]])
    return Runs(np.stack([edges[:-1], edges[1:]], axis=1))


class _Positions(Operator):
    """The samples at some positions of an order, one request after another. A skipped one leaves a `HOLE`."""

    countable = True

    def __init__(self, parts: Parts, bounds: Numbers, order: Order, positions: Order) -> None:
        super().__init__(parts.node, parts.reader)
        self._parts, self._bounds, self._order, self._positions = parts, bounds, order, positions
        self.count = positions.size

    def mark_delivered(self, taken: Spans) -> None:
        if not isinstance(self._positions, Runs):
            raise StateError("DataLoader workers that never heard of an epoch cannot hand on its rest. Call set_epoch.")
        self.reader.history.add(history_key(self.node, self.reader), (self._order, self._positions.image(taken)))

    def _requests(self, start: int) -> Iterator[tuple[int, Numbers]]:
        """(part, rows) for everything from `start` on."""
        positions, stored = self._positions, self._parts.catalog.nbytes is not None
        if self._parts.catalog.block or not isinstance(positions, Runs):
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
        most = _ANNOUNCED_AHEAD if self._parts.catalog.block and self._parts.catalog.nbytes else 1
        while True:
            for request in islice(requests, most - len(coming)):
                self._parts.catalog.expect(*request)
                coming.append(request)
            if not coming:
                return
            yield coming.popleft()

    def chunks(self, at: Position) -> Chunks:
        parts, reader = self._parts, self.reader
        seed, requests = common_seed(self.node, reader, "samples", reader.loader_seed), self._requests(at or 0)
        if reader.plan.dry:
            for part, rows in requests:
                addresses = [(parts.catalog, part, row) for row in rows.tolist()]
                yield Chunk(Items(addresses, spread(seed, self._bounds[part] + rows), rows))
            return
        readings = parts.ahead(
            self._announced(requests), lambda request: parts.catalog.read(*request), lambda request: request[0]
        )
        with closing(readings):
            for (part, rows), runs in readings:
                seeds, given = spread(seed, self._bounds[part] + rows), 0
                for values, keys in self._whole(runs, len(rows)):
                    yield Chunk(Items(values, seeds[given : given + len(values)], parts.labels(part, keys)))
                    given += len(values)

    def _whole(self, runs: Iterator[Run], count: int) -> Iterator[tuple[list[object], list[object]]]:
        """`count` values and keys, whatever is lost. The last wait for the checks that end the reading."""
        last: tuple[list[object], list[object]] | None = None
        while True:
            try:
                run = next(runs, None)
            except DataError as error:
                self._parts.lose(error, max(count, 1))
                last = last or ([HOLE] * count, [""] * count)
                break
            if run is None:
                if count:
                    raise RuntimeError(f"{type(self._parts.catalog).__name__}.read was off by {count} samples.")
                break
            values, count = run.values, count - len(run.values)
            if self._parts.damaged(values, run):
                values = [HOLE if isinstance(value, DataError) else value for value in values]
            if count:
                yield values, run.keys
            else:
                last = values, run.keys
        if last:
            yield last
