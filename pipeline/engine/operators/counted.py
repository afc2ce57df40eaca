"""A lane of a source whose counts are known. Its position is the number of samples taken."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain, islice, pairwise
from typing import Any, cast

import numpy as np

from shardline.engine.operators.base import Operator, Stream, carry_key, common_seed, history_key
from shardline.engine.operators.lanes import in_turn
from shardline.engine.operators.parts import INTERLEAVED, Parts
from shardline.engine.operators.reader import Reader
from shardline.engine.ordering.carry import Carry, Leftovers
from shardline.engine.ordering.editions import dropped_numbers, positions_of
from shardline.engine.ordering.epoch import lane_range, order_samples
from shardline.engine.ordering.order import (
    Blocks,
    Composed,
    Copies,
    Draws,
    Joined,
    Order,
    Runs,
    Shifted,
    Strided,
    SweptDraws,
    Wrapped,
)
from shardline.engine.ordering.spans import Spans, span, union, without
from shardline.engine.planning.places import PLACES
from shardline.engine.planning.plan import Node
from shardline.engine.running.chunks import Chunk, Chunks, Position
from shardline.engine.running.places import is_addressable, read_addresses
from shardline.sources.catalog import Reading, Run
from shardline.sources.errors import DataError, StateError, UsageError
from shardline.sources.hashing import Numbers, spread
from shardline.stages.base.items import HOLE, Items
from shardline.stages.base.source import RepeatSamples
from shardline.stages.inputs.indices import Indices
from shardline.stages.ranks import Layout

_PLANNED_AT_ONCE = 16384
_ANNOUNCED_AHEAD = 96
SORTED_BYTES = 8 << 20
"""About how much is read at once where samples are wanted in another order than that in which they lie."""
_COPY = 1 << 48  # A sample's k-th copy has its number plus k times this, and so a seed of its own.
NO_EPOCH = "DataLoader workers that never heard of an epoch cannot hand on its rest. Call set_epoch."
COPIES_NEED = (
    "repeat_samples needs an index of uncompressed shards (shardline index URLS) or a dataset, and no weights."
)
Request = tuple[int, Numbers, Numbers]
"""A part, its rows, and their numbers."""


def counted_lane(parts: Parts) -> Operator:
    """The reader's samples of what is left of the epoch's order."""
    node, reader, block, bounds = parts.node, parts.reader, parts.catalog.block, parts.catalog.bounds
    carried, drawing = CarriedPositions(node, reader), parts.catalog.drawing
    if reader.carry is None:
        order = remaining_order(parts)
        lane, total = (
            Runs(span(*lane_range(order.size, reader.layout, reader.lane, reader.lanes, reader.rotation))),
            order.size,
        )
    else:
        order, added = _carried_order(parts)
        lane, total = carried.deal(lambda spans: _kept(parts, order, union([spans, added])))
    piece, seed = span(*reader.piece(lane.size)), reader.loader_seed if parts.shuffled else 0
    if (block and parts.shuffled) or drawing:
        reader.runtime.reached[node.number] = "anywhere"
    sequences: list[Order]
    if drawing and not block:  # These draws have used the seed, and must stay in their order.
        own = lane.select(piece)
        edges = [own.size * number // INTERLEAVED for number in range(INTERLEAVED + 1)]
        sequences = [own.select(span(*stretch)) for stretch in pairwise(edges)]
    elif block or not isinstance(order, Runs):
        sequences = [(Composed(lane, Blocks(lane.size, block or 1, seed)) if seed else lane).select(piece)]
    else:
        lane = _by_part(order, bounds, lane)
        stretches = (lane.permuted(seed) if seed else lane).select(piece).rows
        width = max(min(INTERLEAVED, len(stretches)), 1) if parts.shuffled else 1
        sequences = [Runs(stretches[number::width]) for number in range(width)]
    operator = in_turn(node, reader, [Positions(parts, order, each, carried, len(sequences)) for each in sequences])
    operator.total = total
    return operator


def remaining_order(parts: Parts) -> Order:
    """The sample numbers of what earlier countable layouts have left of the epoch."""
    node, reader = parts.node, parts.reader
    whole, revise = partial(whole_order, parts, parts.catalog.bounds), partial(_revised, parts)
    edition = str(parts.editions)
    return reader.history.remaining(history_key(node, reader), whole, revise if parts.is_revised else None, edition)


class CarriedPositions:
    """The positions in an order that a lane leaves to another layout, or is dealt by one."""

    def __init__(self, node: Node, reader: Reader) -> None:
        self._node, self._reader, self.share = node, reader, dict[str, Any]()

    def leave(self, positions: Runs, taken: int, left: Leftovers) -> None:
        """Note those after the first `taken`."""
        if taken < positions.size:
            rest = positions.image(span(taken, positions.size)).ravel().tolist()
            left.records.append(["spans", carry_key(self._node, self._reader), rest])

    def deal(self, revise: Callable[[Spans], Spans]) -> tuple[Runs, int]:
        """The lane's positions, and how many all lanes have."""
        reader, key = self._reader, carry_key(self._node, self._reader)
        carry = cast(Carry, reader.carry)

        def own() -> list[int]:
            everyone: Runs = carry.pooled(key, lambda records: Runs(revise(union([_spans(list(chain(*records)))]))))
            carry.facts[key] = everyone.size
            stretch = lane_range(everyone.size, Layout(), reader.lane, reader.lanes, reader.rotation)
            return everyone.select(span(*stretch)).rows.ravel().tolist()

        name, share = carry.share(key, reader.lane, own)
        total, self.share = carry.facts.get(key, 0), {name: share} if share else {}
        # A share that is used up is never read, but its count is still wanted.
        return Runs(_spans(share or [0, reader.share(total)])), total


def _spans(edges: list[int]) -> Spans:
    return np.array(edges, np.int64).reshape(-1, 2)


def whole_order(parts: Parts, bounds: Numbers, editions: int | None = None) -> Order:
    """The sample numbers of a whole epoch, in the first so many editions of the data."""
    catalog, source, lanes = parts.catalog, parts.node.stage, parts.layout.lanes
    order = order_samples(bounds[: parts.edges[1] + 1], catalog.block, parts.layout, *parts.seeds)
    for edition in range(1, len(parts.editions) if editions is None else editions):
        order = _extended(parts, order, edition)
    if repeated := source.find(RepeatSamples):
        if not catalog.block or catalog.drawing:
            raise UsageError(COPIES_NEED)
        size = order.size * (1 if repeated.shorten else repeated.copies)
        order = Copies(order, _COPY, int(repeated.copies), size, lanes, catalog.block)
    if drawing := catalog.drawing:
        order = Draws(*drawing, parts.draws_seed) if catalog.block else SweptDraws(*drawing, parts.draws_seed, bounds)
    if not isinstance(source, Indices):
        return order
    if (left := order.size % lanes) and (source.drop_last or source.pad):
        order = Composed(order, Wrapped(order.size - left + source.pad * lanes, order.size))
    return Composed(order, Strided(order.size, lanes)) if source.share == "strided" and not repeated else order


def _extended(parts: Parts, order: Order, edition: int) -> Order:
    """`order`, and then the samples of the parts that an edition adds."""
    bounds = parts.catalog.bounds[parts.edges[edition] : parts.edges[edition + 1] + 1]
    if bounds[0] == bounds[-1]:
        return order
    added = order_samples(bounds - bounds[0], parts.catalog.block, Layout(), *parts.seeds)
    if isinstance(order, Runs) and isinstance(added, Runs):
        return Runs(np.concatenate([order.rows, added.rows + bounds[0]]))
    return Joined([order, Shifted(added, int(bounds[0]))])


def _kept(parts: Parts, order: Order, spans: Spans) -> Spans:
    """The positions whose samples the latest edition has not dropped."""
    if not parts.is_revised or parts.editions[-1][1] == parts.editions[-2][1]:
        return spans
    dropped = dropped_numbers(parts.catalog, parts.reader.runtime.catalog(parts.node.number, parts.editions[-1:]))
    copies = repeated.copies if (repeated := parts.node.stage.find(RepeatSamples)) else 1
    dropped = (dropped + _COPY * np.arange(copies)[:, None]).ravel()
    return without(spans, positions_of(dropped, order, spans), order.size)


def _revised(parts: Parts, order: Order) -> Order:
    order = _extended(parts, order, len(parts.editions) - 1)
    return order.select(_kept(parts, order, span(0, order.size)))


def _carried_order(parts: Parts) -> tuple[Order, Spans]:
    """The order in which leftovers are counted, and its positions that the latest edition has just added."""
    node, reader, last = parts.node, parts.reader, len(parts.editions) - 1
    earlier = reader.history.before(history_key(node, reader, "editions"))
    begun = len(earlier[-1][0]) if earlier else 1
    whole = partial(whole_order, parts, parts.catalog.bounds, begun)
    order, before = (
        reader.history.remaining(history_key(node, reader), whole, None, str([parts.layout, parts.editions[:begun]])),
        0,
    )
    for edition in range(begun, last + 1):
        before, order = order.size, _extended(parts, order, edition)
    return order, span(before, order.size * parts.is_revised)


def _by_part(order: Runs, bounds: Numbers, lane: Runs) -> Runs:
    """The lane's positions, in rows that each read forwards through one part."""
    runs = order.select(lane.rows)
    parts = np.searchsorted(bounds, runs.rows[:, 0], "right")
    breaks = np.flatnonzero((parts[1:] != parts[:-1]) | (runs.rows[1:, 0] < runs.rows[:-1, 1])) + 1
    edges = np.concatenate([[0], runs.bounds[breaks], [runs.size]])
    return lane.select(np.stack([edges[:-1], edges[1:]], axis=1))


class Positions(Operator):
    """The samples at some positions of an order, one request after another. A skipped one leaves a `HOLE`."""

    countable = True

    def __init__(self, parts: Parts, order: Order, positions: Order, carried: CarriedPositions, among: int) -> None:
        super().__init__(parts.node, parts.reader)
        self._parts, self._bounds, self._order, self._positions = parts, parts.catalog.bounds, order, positions
        self.count, self._carried, self._among = positions.size, carried, among
        self._whole_size = max(int(self._bounds[-1]), 1)

    def inputs_at(self, at: Position) -> list[tuple[Operator, Position]]:
        return []

    def share_at(self, at: Position) -> dict[str, Any]:
        return self._carried.share

    def leave(self, at: Position, left: Leftovers) -> None:
        if not isinstance(self._positions, Runs):
            left.obstacle = NO_EPOCH
            return
        if self._parts.is_revised and self.reader.carry is None:
            left.obstacle = "The data and on_error were changed at one resume. Go on until the next cycle or epoch."
        reader, size, whole = self.reader, self._positions.size, self._whole_size
        self._carried.leave(self._positions, at or 0, left)
        self._parts.leave_editions(left)
        # What earlier layouts have done counts for all lanes alike.
        own = 1 / reader.lanes / self._among if reader.carry or reader.history.earlier else size / whole
        left.passes[self.node.number] += own - (size - (at or 0)) / whole

    def mark_delivered(self, taken: Spans) -> None:
        if not isinstance(self._positions, Runs):
            raise StateError(NO_EPOCH)
        self.reader.history.add(history_key(self.node, self.reader), (self._order, self._positions.image(taken)))
        self.reader.history.add(history_key(self.node, self.reader, "editions"), self._parts.editions)

    def _requests(self, start: int) -> Iterator[Request]:
        """Those for everything from `start` on."""
        positions = self._positions
        if self._parts.catalog.block or not isinstance(positions, Runs):
            edges: Sequence[int] = range(start, positions.size + _PLANNED_AT_ONCE, _PLANNED_AT_ONCE)
        else:
            edges = [start, *positions.bounds[positions.bounds > start].tolist()]
        for first, beyond in pairwise(edges):
            yield from self.requests_for(self._order.at(positions.at(np.arange(first, min(beyond, positions.size)))))

    def requests_for(self, own: Numbers) -> Iterator[Request]:
        """Those for the samples with these numbers, which tell a sample's copies or draws apart."""
        catalog = self._parts.catalog
        numbers = own % _COPY if self.node.stage.find(RepeatSamples) else own
        numbers, stored = numbers % self._bounds[-1] if catalog.drawing else numbers, catalog.nbytes is not None
        if len(self._bounds) == 2 and not stored:
            yield 0, numbers, own
            return
        parts = np.searchsorted(self._bounds, numbers, "right") - 1
        breaks = parts[1:] != parts[:-1]
        if stored:  # Rows that do not ascend would all be held, to be put in order.
            breaks |= np.diff(numbers) < (0 if catalog.drawing else 1)
        cuts = [0, *(np.flatnonzero(breaks) + 1).tolist(), len(numbers)]
        rows = numbers - self._bounds[parts]
        yield from ((int(parts[a]), rows[a:b], own[a:b]) for a, b in pairwise(cuts))

    def _announced(self, requests: Iterator[Request]) -> Iterator[Request]:
        coming: deque[Request] = deque()
        most = _ANNOUNCED_AHEAD if self._parts.catalog.block and self._parts.catalog.nbytes else 1
        while True:
            for request in islice(requests, most - len(coming)):
                self._parts.catalog.expect(*request[:2])
                coming.append(request)
            if not coming:
                return
            yield coming.popleft()

    def chunks(self, at: Position) -> Chunks:
        catalog = self._parts.catalog
        scattered = (catalog.drawing or catalog.scatters) and catalog.block and catalog.nbytes
        return self._scattered(at or 0) if scattered else self.read(self._requests(at or 0))

    def _scattered(self, start: int) -> Chunks:
        """Samples from all over the data. Some at a time are read in the order in which they lie, and put back."""
        size, places = max(SORTED_BYTES // max(self._parts.catalog.sample_bytes, 1024), 1), deque[Numbers]()

        def requests() -> Iterator[Request]:
            for first in range(start, self._positions.size, size):
                numbers = self._order.at(self._positions.at(np.arange(first, min(first + size, self._positions.size))))
                forwards = np.argsort(numbers % (self._bounds[-1] if self._parts.catalog.drawing else _COPY))
                places.append(np.argsort(forwards))
                yield from self.requests_for(numbers[forwards])

        with self.stream(self.read(requests())) as stream:
            while stream.ready():
                yield Chunk(stream.take(len(places[0])).pick(places.popleft()))

    def stream(self, chunks: Chunks) -> Stream:
        """The chunks, in a form from which any number of samples can be taken."""
        return _Given(self, chunks).open()

    def read(self, requests: Iterator[Request]) -> Chunks:
        """The samples that the requests ask for."""
        parts, reader = self._parts, self.reader
        seed = common_seed(self.node, reader, "samples", reader.loader_seed)
        if reader.plan.dry:
            for part, rows, numbers in requests:
                addresses = [(parts.catalog, part, row) for row in rows.tolist()]
                yield Chunk(Items(addresses, spread(seed, numbers), rows))
            return
        read: Callable[[int, Numbers], Reading] = parts.catalog.read
        if self.node.sends == PLACES and is_addressable(parts.catalog):  # One that has grown within the epoch is not.
            read = partial(read_addresses, parts.catalog, self.node.number, self.node.promises.holes)
        else:
            requests = self._announced(requests)
        readings = parts.ahead(requests, lambda request: read(*request[:2]), lambda request: request[0])
        with closing(readings):
            for (part, rows, numbers), runs in readings:
                seeds, given = spread(seed, numbers), 0
                for values, keys in self._whole(runs, len(rows)):
                    yield Chunk(parts.items(part, values, seeds[given : given + len(values)], keys))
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


class _Given(Operator):
    """Some chunks that are already under way."""

    countable = True

    def __init__(self, owner: Operator, chunks: Chunks) -> None:
        super().__init__(owner.node, owner.reader)
        self._chunks = chunks

    def chunks(self, at: Position) -> Chunks:
        return self._chunks
