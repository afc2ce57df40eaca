"""A lane of a source whose counts are unknown. Its position is a cursor in each open part."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import lru_cache, partial
from itertools import count, pairwise
from typing import Any

import numpy as np

from shardline.engine.operators.base import Operator, carry_key, common_seed, own_seed
from shardline.engine.operators.lanes import in_turn
from shardline.engine.operators.parts import INTERLEAVED, Parts
from shardline.engine.ordering.carry import SALT, Carry, Leftovers
from shardline.engine.ordering.dealing import ENDLESS, WHOLE, Portion, WholeParts, deal_parts
from shardline.engine.ordering.epoch import lane_portions, order_parts, permuted
from shardline.engine.ordering.portions import Line, as_ranges, from_ranges
from shardline.engine.running.chunks import END, Chunk, Chunks, Position
from shardline.sources.catalog import Run
from shardline.sources.errors import DataError
from shardline.sources.hashing import Numbers, derive, spread

_UNEVEN = 1.5


def scanned_lane(parts: Parts) -> Operator:
    """The reader's share of the parts, each once."""
    node, reader, share = parts.node, parts.reader, dict[str, Any]()
    if reader.carry:
        name, stored = reader.carry.share(carry_key(node, reader), reader.lane, partial(_dealt, parts, reader.carry))
        portions, share = _loaded(parts, stored or [[], []]), {name: stored} if stored and any(stored) else {}
    elif reader.plan.elastic:
        order = _order(parts)
        portions = Line(WholeParts(order), parts.catalog.weights[order]).stretch(reader.lane_index, reader.lanes)
    else:
        portions = lane_portions(len(parts.catalog.names), reader.layout, reader.lane, reader.rotation, *parts.seeds)
    if parts.shuffled and reader.loader_seed:
        portions = permuted(portions, common_seed(node, reader, "salt", reader.loader_seed))
    portions = deal_parts(portions, reader.worker_index, reader.workers)
    if not reader.carry:
        _warn_of_shares(parts, portions)
    width = max(min(INTERLEAVED, len(portions)), 1) if parts.shuffled else 1
    return in_turn(node, reader, [_Listed(parts, portions[at::width], share, width) for at in range(width)])


def _warn_of_shares(parts: Parts, portions: list[Portion]) -> None:
    reader, catalog, source = parts.reader, parts.catalog, parts.node.stage
    if any(portion.stride > 1 for portion in portions) and catalog.sharing_remedy:
        reader.runtime.warn_once(
            f"{len(catalog.names)} shards do not divide among {reader.readers} readers. Those left over are shared: "
            "each of k readers keeps every k-th sample, so their bytes are read k times. No sample is lost. "
            f"To avoid it, {catalog.sharing_remedy} or use a multiple of the readers."
        )
    if parts.node.placement.cycled and reader.readers > 1 and not reader.plan.elastic and catalog.resumable:
        own = sum(catalog.weights[portion.part] * portion.fraction for portion in portions) * reader.readers
        if not 1 / _UNEVEN < own < _UNEVEN:
            reader.runtime.warn_once(
                f"The files of {source!r} differ in size, and are dealt whole, so some readers begin their next cycle "
                "early, and some samples come several times before others come once. Pass lanes= and elastic=True, "
                "which deals them by size."
            )


def _order(parts: Parts) -> Numbers:
    """The parts in this cycle's order."""
    orders = [first + order_parts(stop - first, parts.seeds[0]) for first, stop in pairwise(parts.edges)]
    return np.concatenate(orders)


@lru_cache(256)
def _places(edges: tuple[int, ...], seed: int | None) -> Numbers:
    """Where each part comes in that order."""
    orders = [first + np.argsort(order_parts(stop - first, seed)) for first, stop in pairwise(edges)]
    return np.concatenate(orders)


def untouched_portions(parts: Parts, lanes: list[int]) -> list[Any]:
    """The record of all that some lanes would read in a cycle that none of them has begun."""
    reader, order = parts.reader, _order(parts)
    indices = [(lane - reader.rotation) % reader.lanes for lane in lanes]
    if reader.plan.elastic:
        line = Line(WholeParts(order), parts.catalog.weights[order])
        return _stored(parts, [portion for index in indices for portion in line.stretch(index, reader.lanes)])
    whole = len(order) - len(order) % reader.lanes
    shared = [portion for index in indices for portion in deal_parts(WholeParts(order[whole:]), index, reader.lanes)]
    rows, ranges = _stored(parts, shared)
    return [rows, [*ranges, *([index, whole, reader.lanes] for index in indices)]]


def _stored(parts: Parts, portions: Sequence[Portion]) -> list[Any]:
    """Portions as JSON: those that are begun or shared, and the places of the others in the order."""
    whole = [portion.part for portion in portions if portion == Portion(portion.part)]
    places = _places(tuple(parts.edges), parts.seeds[0])[whole]
    others = [portion for portion in portions if portion != Portion(portion.part)]
    # Most have all of their part, and then only three numbers tell them apart.
    rows = [[p.part, p.cursor, p.row, *([] if p[1:5] == Portion(0)[1:5] else p[1:5])] for p in others]
    return [rows, as_ranges(np.sort(places))]


def _begun(rows: list[list[int]]) -> list[Portion]:
    return [Portion(part, *rest)._replace(cursor=cursor, row=row) for part, cursor, row, *rest in rows]


def _loaded(parts: Parts, stored: list[Any]) -> list[Portion]:
    return [*_begun(stored[0]), *map(Portion, _order(parts)[from_ranges(stored[1])].tolist())]


def _weight(parts: Parts, portion: Portion) -> float:
    """About how much of the data is left in a portion."""
    ahead = 1 - parts.catalog.progress(portion.part, portion.cursor) if portion.cursor else 1
    return float(parts.catalog.weights[portion.part]) * portion.fraction * ahead


def _dealt(parts: Parts, carry: Carry) -> list[Any]:
    """The lane's share of what all lanes have left."""

    def line(records: list[Any]) -> Line:
        added = [parts.edges[-2:]] * parts.is_revised
        places = np.sort(from_ranges([*(each for _, ranges in records for each in ranges), *added]))
        begun, whole = sorted(_begun([row for rows, _ in records for row in rows])), _order(parts)[places]
        weights = np.concatenate([[_weight(parts, portion) for portion in begun], parts.catalog.weights[whole]])
        return Line([*begun, *map(Portion, whole.tolist())], weights)

    everyone: Line = carry.pooled(carry_key(parts.node, parts.reader), line)
    return _stored(parts, everyone.stretch(parts.reader.lane_index, parts.reader.lanes))


def resampled_lane(parts: Parts) -> Operator:
    """Parts drawn with replacement, for ever. Another layout goes on with other draws."""
    salt = [parts.reader.carry.facts[SALT]] if parts.reader.carry else []
    seeds = [own_seed(parts.node, parts.reader, "draws", number, *salt) for number in range(INTERLEAVED)]
    draws = [_Portions(parts, partial(_drawn, len(parts.catalog.names), seed), ENDLESS) for seed in seeds]
    return in_turn(parts.node, parts.reader, draws)


def _listed(portions: Sequence[Portion], start: int) -> Iterator[tuple[int, Portion, int]]:
    return ((number, portions[number], 0) for number in range(start, len(portions)))


def _drawn(parts: int, seed: int, start: int) -> Iterator[tuple[int, Portion, int]]:
    return ((number, Portion(derive(seed, number) % parts), derive(seed, number)) for number in count(start))


class _Portions(Operator):
    """Portions, one after another. A position is [the portion's number, a cursor, the row there].

    `portions(start)` gives each one's number, the portion, and what tells its repeats apart.
    """

    unit = "resampled shards"

    def __init__(
        self, parts: Parts, portions: Callable[[int], Iterator[tuple[int, Portion, int]]], count: int | None = None
    ) -> None:
        super().__init__(parts.node, parts.reader)
        self._parts, self._portions, self.count, self.total = parts, portions, count, count
        self.patience = 32 * len(parts.catalog.names)

    def inputs_at(self, at: Position) -> list[tuple[Operator, Position]]:
        return []

    def leave(self, at: Position, left: Leftovers) -> None:
        left.passes[self.node.number] += (at[0] if at else 0) / len(self._parts.catalog.names)

    def chunks(self, at: Position) -> Chunks:
        first, cursor, first_row = at or (0, 0, 0)
        readings = self._parts.ahead(
            self._portions(first),
            lambda entry: self._parts.catalog.scan(
                entry[1].part, cursor if at and entry[0] == first else entry[1].cursor
            ),
            lambda entry: entry[1].part,
            lambda entry: entry[1].high - entry[1].low < WHOLE // 2,
        )
        with closing(readings):
            for (number, portion, repeat), runs in readings:
                row = first_row if at and number == first else portion.row
                seed = common_seed(self.node, self.reader, "samples", self.reader.loader_seed, portion.part, repeat)
                for run in self._until_error(runs, portion):
                    yield self._share(run, number, portion, row, seed)
                    row += len(run.values)
                yield Chunk.empty(1)

    def _until_error(self, runs: Iterator[Run], portion: Portion) -> Iterator[Run]:
        try:
            yield from runs
        except DataError as error:
            self._parts.lose(error, int(portion.first == portion.low == 0))

    def _share(self, run: Run, number: int, portion: Portion, row: int, seed: int) -> Chunk:
        """The portion's samples of a run that starts at `row`."""
        rows, values, keys = portion.rows(row, row + len(run.values)), run.values, run.keys
        if len(rows) < len(values):
            mine = (rows - row).tolist()
            values, keys = (
                [values[at] for at in mine],
                keys[mine] if isinstance(keys, np.ndarray) else [keys[at] for at in mine],
            )
        items = self._parts.items(portion.part, values, spread(seed, rows), keys)
        cursors = run.cursors
        chunk = Chunk(items, lambda taken: [number, int(cursors[rows[taken - 1] - row]), int(rows[taken - 1]) + 1])
        damaged = self._parts.damaged(values, run)
        return chunk.keeping(np.delete(np.arange(len(rows)), damaged)) if damaged else chunk


class _Listed(_Portions):
    """Some of a lane's portions. The lane reads `among` such lists in turn, and has this `share` of a carry."""

    def __init__(self, parts: Parts, portions: list[Portion], share: dict[str, Any], among: int) -> None:
        super().__init__(parts, partial(_listed, portions))
        self._all, self._own_share, self._among = portions, share, among

    def share_at(self, at: Position) -> dict[str, Any]:
        return self._own_share

    def leave_nothing(self, left: Leftovers) -> None:
        self.leave(END, left)

    def leave(self, at: Position, left: Leftovers) -> None:
        parts, reader, rest = self._parts, self.reader, [] if at == END else self._all[at[0] if at else 0 :]
        if at and rest:
            rest[0] = rest[0]._replace(cursor=at[1], row=at[2])
        if rest:
            left.records.append(["portions", carry_key(self.node, reader), _stored(parts, rest)])
        parts.leave_editions(left)
        # What earlier layouts have done counts for all lanes alike.
        own = 1 / reader.lanes / self._among if reader.carry else sum(_weight(parts, each) for each in self._all)
        left.passes[self.node.number] += own - sum(_weight(parts, each) for each in rest)
