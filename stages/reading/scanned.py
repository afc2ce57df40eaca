"""A lane of a source whose counts are unknown. Its position is a cursor in each open part."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import count

import numpy as np

from shardline.sources.catalog import Run
from shardline.sources.errors import DataError, ShardlineError
from shardline.sources.hashing import derive, spread
from shardline.stages.core.flow import Chunk, Chunks, Flow, Position
from shardline.stages.core.items import Items
from shardline.stages.core.turns import in_turn
from shardline.stages.planning.dealing import ENDLESS, Portion
from shardline.stages.planning.epoch import deal_portions
from shardline.stages.reading.reader import STRANDS, Reader

# Draws of nothing but empty parts, for each part, after which a resampled source counts as empty.
_PATIENCE = 32


def scanned_lane(reader: Reader, shuffled: bool) -> Flow:
    """The reader's share of the parts, each once."""
    context, names = reader.context, reader.catalog.names
    portions = deal_portions(len(names), shuffled, context)
    if any(portion.stride > 1 for portion in portions) and reader.catalog.sharing_remedy:
        context.runtime.say_once(
            f"{len(names)} shards do not divide among {context.readers} readers. Those left over are shared: "
            "each of k readers keeps every k-th sample, so their bytes are read k times. No sample is lost. "
            f"To avoid it, {reader.catalog.sharing_remedy} or use a multiple of the readers."
        )
    width = max(min(STRANDS, len(portions)), 1) if shuffled else 1
    return in_turn([_Strand(reader, partial(_listed, portions[number::width])) for number in range(width)])


def resampled_lane(reader: Reader) -> Flow:
    """Parts drawn with replacement, for ever."""
    seeds = [reader.context.own_seed("draws", number) for number in range(STRANDS)]
    flow = in_turn([_Strand(reader, partial(_drawn, len(reader.catalog.names), seed)) for seed in seeds])
    flow.count = flow.total = ENDLESS
    return flow


def _listed(portions: Sequence[Portion], start: int) -> Iterator[tuple[int, Portion, int]]:
    return ((number, portions[number], 0) for number in range(start, len(portions)))


def _drawn(parts: int, seed: int, start: int) -> Iterator[tuple[int, Portion, int]]:
    return ((number, Portion(derive(seed, number) % parts), derive(seed, number)) for number in count(start))


class _Strand(Flow):
    """Portions, one after another. A position is [the portion's number, a cursor, the row there].

    `portions(start)` gives each one's number, the portion, and what tells its repeats apart.
    """

    def __init__(self, reader: Reader, portions: Callable[[int], Iterator[tuple[int, Portion, int]]]) -> None:
        self._reader, self._portions = reader, portions

    def chunks(self, at: Position) -> Chunks:
        first, cursor, first_row = at or (0, 0, 0)
        reader, context, empty = self._reader, self._reader.context, 0
        readings = reader.ahead(
            self._portions(first),
            lambda entry: reader.catalog.scan(entry[1].part, cursor if entry[0] == first else 0),
            lambda entry: entry[1].part,
        )
        with closing(readings):
            for (number, portion, repeat), runs in readings:
                row, empty = first_row if number == first else 0, empty + 1
                seed = context.common_seed("samples", context.salt, portion.part, repeat)
                for run in self._until_error(runs, portion):
                    if chunk := self._share(run, number, portion, row, seed):
                        empty = 0
                        yield chunk
                    row += len(run.values)
                if empty > _PATIENCE * len(reader.catalog.names):
                    raise ShardlineError(
                        f"{empty} resampled shards in a row gave no sample, {reader.catalog.names[portion.part]} "
                        "among them. They are empty, or all that they hold is skipped."
                    )

    def _until_error(self, runs: Iterator[Run], portion: Portion) -> Iterator[Run]:
        try:
            yield from runs
        except DataError as error:
            self._reader.lose(error, int(portion.first == 0))

    def _share(self, run: Run, number: int, portion: Portion, row: int, seed: int) -> Chunk | None:
        """The portion's samples of a run that starts at `row`."""
        mine = slice((portion.first - row) % portion.stride, None, portion.stride)
        rows, values, keys = np.arange(row, row + len(run.values))[mine], run.values, run.keys
        if portion.stride > 1:
            values, keys = values[mine], keys[mine]
        items = Items(values, spread(seed, rows), self._reader.labels(portion.part, keys))
        cursors = run.cursors
        chunk = Chunk(items, lambda taken: [number, int(cursors[rows[taken - 1] - row]), int(rows[taken - 1]) + 1])
        if (kept := self._reader.sound(values, run.damaged)) is not None:
            chunk = chunk.keeping(np.array(kept, np.int64))
        return chunk if chunk.items else None
