"""A lane of a source whose counts are unknown. Its position is a cursor in each open part."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import count

import numpy as np

from shardline.engine.operators.base import Operator, common_seed, own_seed
from shardline.engine.operators.lanes import in_turn
from shardline.engine.operators.parts import INTERLEAVED, Parts
from shardline.engine.ordering.dealing import ENDLESS, Portion, deal_parts
from shardline.engine.ordering.epoch import lane_portions, permuted
from shardline.engine.running.chunks import Chunk, Chunks, Position
from shardline.sources.catalog import Run
from shardline.sources.errors import DataError
from shardline.sources.hashing import derive, spread
from shardline.stages.base.items import Items


def scanned_lane(parts: Parts) -> Operator:
    """The reader's share of the parts, each once."""
    node, reader, names = parts.node, parts.reader, parts.catalog.names
    portions = lane_portions(len(names), reader.layout, reader.lane, reader.rotation, *parts.seeds)
    if parts.shuffled and reader.loader_seed:
        portions = permuted(portions, common_seed(node, reader, "salt", reader.loader_seed))
    portions = deal_parts(portions, reader.worker_index, reader.workers)
    if any(portion.stride > 1 for portion in portions) and parts.catalog.sharing_remedy:
        reader.runtime.warn_once(
            f"{len(names)} shards do not divide among {reader.readers} readers. Those left over are shared: "
            "each of k readers keeps every k-th sample, so their bytes are read k times. No sample is lost. "
            f"To avoid it, {parts.catalog.sharing_remedy} or use a multiple of the readers."
        )
    width = max(min(INTERLEAVED, len(portions)), 1) if parts.shuffled else 1
    return in_turn(node, reader, [_Portions(parts, partial(_listed, portions[at::width])) for at in range(width)])


def resampled_lane(parts: Parts) -> Operator:
    """Parts drawn with replacement, for ever."""
    seeds = [own_seed(parts.node, parts.reader, "draws", number) for number in range(INTERLEAVED)]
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

    def chunks(self, at: Position) -> Chunks:
        first, cursor, first_row = at or (0, 0, 0)
        readings = self._parts.ahead(
            self._portions(first),
            lambda entry: self._parts.catalog.scan(entry[1].part, cursor if entry[0] == first else 0),
            lambda entry: entry[1].part,
        )
        with closing(readings):
            for (number, portion, repeat), runs in readings:
                row = first_row if number == first else 0
                seed = common_seed(self.node, self.reader, "samples", self.reader.loader_seed, portion.part, repeat)
                for run in self._until_error(runs, portion):
                    yield self._share(run, number, portion, row, seed)
                    row += len(run.values)
                yield Chunk.empty(1)

    def _until_error(self, runs: Iterator[Run], portion: Portion) -> Iterator[Run]:
        try:
            yield from runs
        except DataError as error:
            self._parts.lose(error, int(portion.first == 0))

    def _share(self, run: Run, number: int, portion: Portion, row: int, seed: int) -> Chunk:
        """The portion's samples of a run that starts at `row`."""
        mine = slice((portion.first - row) % portion.stride, None, portion.stride)
        rows, values, keys = np.arange(row, row + len(run.values))[mine], run.values, run.keys
        if portion.stride > 1:
            values, keys = values[mine], keys[mine]
        items = Items(values, spread(seed, rows), self._parts.labels(portion.part, keys))
        cursors = run.cursors
        chunk = Chunk(items, lambda taken: [number, int(cursors[rows[taken - 1] - row]), int(rows[taken - 1]) + 1])
        damaged = self._parts.damaged(values, run)
        return chunk.keeping(np.delete(np.arange(len(rows)), damaged)) if damaged else chunk
