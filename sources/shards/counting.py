"""Read rows of a shard that can only be scanned from its start, and hold it to its count."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import chain, islice

from shardline.sources.catalog import Reading, Run
from shardline.sources.errors import DataError, StaleIndexError
from shardline.sources.hashing import Numbers
from shardline.sources.shards.shard import IndexedShard, choose

_ROWS = 4096  # are handled at a time


def rows_of(
    runs: Iterator[Run], rows: Numbers, count: int, wrong: Callable[[str], StaleIndexError]
) -> Iterator[tuple[Numbers, Run]]:
    """Pick ascending `rows` from the runs of a whole shard. `wrong(found)` is the error for another count.

    An error takes one row, and if damage hid more samples than that, they take the shard's last rows.
    Every reader of the shard therefore numbers it alike.
    """
    row, last = 0, int(rows[-1]) if len(rows) else -1
    damage = None
    for run in runs:
        if run.damaged and damage is None:
            damage = next(value for value in run.values if isinstance(value, DataError))
        end = row + len(run.values)
        late = None
        if end >= count and last == count - 1:
            # Look before the last row leaves: a consumer that has all its rows may never ask again.
            late = _check_end(chain(run.values[count - row :], (v for r in runs for v in r.values)), wrong)
        chosen, run = choose(run, row, rows)
        if len(chosen):
            yield chosen, run
        if late is not None:
            raise late
        if end > last:
            return
        row = end
    if row < count and damage is None:
        raise wrong(f"only {row:,}")
    rest = rows[rows.searchsorted(row) :]
    for first in range(0, len(rest), _ROWS):
        chosen = rest[first : first + _ROWS]
        yield chosen, Run([damage] * len(chosen), [""] * len(chosen), 0, (), True)


def _check_end(values: Iterator[object], wrong: Callable[[str], StaleIndexError]) -> DataError | None:
    """Raise if a sample follows the last counted one. Return damage that follows it."""
    damage = None
    try:
        for value in values:
            if not isinstance(value, DataError):
                raise wrong("more")
            damage = damage or value
    except DataError as error:
        return error
    return damage


def indexed_rows(shard: IndexedShard, reading: Reading, rows: Numbers) -> Iterator[Run]:
    """Ascending rows of a compressed shard, checked against its sidecar."""
    count = shard.entry.samples
    runs = _aligned(shard, reading)
    for chosen, run in rows_of(runs, rows, count, lambda found: shard.stale(f"{count:,} samples became {found}")):
        yield shard.verified(shard.table(int(chosen[0]), int(chosen[-1]) + 1), chosen, run)


def _indexed_keys(shard: IndexedShard) -> Iterator[str]:
    for start in range(0, shard.entry.samples, _ROWS):
        stop = min(shard.entry.samples, start + _ROWS)
        yield from shard.table(start, stop).keys(start, stop)


def _aligned(shard: IndexedShard, reading: Reading) -> Iterator[Run]:
    """The shard's runs with one error for each sample that damage took, as the indexed keys tell."""
    expected = _indexed_keys(shard)
    damage: DataError | None = None
    for run in reading:
        if not run.damaged and damage is None:
            if list(run.keys) != list(islice(expected, len(run.values))):
                raise shard.stale(f"its samples from {run.keys[0]!r} on are not the indexed ones")
            yield run
            continue
        values, keys = [], []
        for value, key in zip(run.values, run.keys):
            if isinstance(value, DataError):
                damage = damage or value
                continue
            while (indexed := next(expected, None)) != key:
                if damage is None or indexed is None:
                    raise shard.stale(f"the sample {key!r} is not indexed there")
                values.append(damage)
                keys.append(indexed)
            values.append(value)
            keys.append(key)
            damage = None
        yield Run(values, keys, run.nbytes, (), any(isinstance(value, DataError) for value in values))
    if damage is not None:
        lost = False
        while keys := list(islice(expected, _ROWS)):
            lost = True
            yield Run([damage] * len(keys), keys, 0, (), True)
        if not lost:
            raise damage
