"""A catalog as a pipeline's directives leave it: joined, divided, narrowed, weighted, and keyed for planned groups."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline.sources.catalog import TABLE_CHOICE, Catalog, Drawing, Reading, Run
from shardline.sources.errors import DataError, ShardlineWarning, UsageError
from shardline.sources.hashing import Numbers, digest
from shardline.sources.joins import Divided, Joined, JoinedRows, open_join
from shardline.sources.storage import Storage
from shardline.stages.base.items import duplicate
from shardline.stages.base.source import Directive, Narrowing
from shardline.stages.columns import Columns, chunks_of
from shardline.stages.frames import MixedBy
from shardline.stages.planned import Keys, PlannedBy
from shardline.stages.segments import Segmented, Segments
from shardline.stages.subset import Subset, chosen_by_key
from shardline.stages.tables import Join, Weigh, Where

CHOOSING = (Narrowing, Weigh, PlannedBy, MixedBy)
"""The directives that a `Selection` carries out."""

_COPIES_AT_ONCE = 256

_Test = Where | tuple[Join, Joined]
"""A filter, or a join whose samples must have rows."""


def _hash(pieces: Sequence[Any]) -> str:
    hasher = hashlib.blake2b(digest_size=8)
    for piece in pieces:
        hasher.update(piece.data)
    return hasher.hexdigest()


class Selection(Catalog):
    """The samples of a catalog that all `directives` keep, numbered afresh, with the fields that they join.

    Attributes:
        planned: The keys of a later stage's groups, if those are planned.
    """

    def __init__(self, whole: Catalog, storage: Storage | None, directives: Sequence[Directive]) -> None:
        subsets = [each for each in directives if isinstance(each, Subset)]
        _check(whole, storage, [each for each in directives if not isinstance(each, Subset)])
        self.nbytes, self.urls = whole.nbytes, whole.urls
        self.sample_bytes, self.scatters = whole.sample_bytes, whole.scatters
        divides = any(isinstance(each, Segments) or (isinstance(each, Join) and each.many) for each in directives)
        self._masks = chosen_by_key(whole, subsets, divides) if subsets else None
        self._facts = {} if self._masks is None else {"subset": _hash(self._masks)}
        self._whole, self._latest = whole, (-1, np.empty(0, np.int64))
        choice = self._apply(storage, directives)
        self.names, self.block, self.counts = self._whole.names, self._whole.block, self._whole.counts
        if self._masks is not None:
            self.counts = np.array([np.count_nonzero(np.unpackbits(mask)) for mask in self._masks], np.int64)
        self.planned: Keys | None = None
        for each in directives:
            if isinstance(each, Weigh):
                self.drawing = _drawing(each, each.weights(self.chunks()))
                choice.append(f"{self.drawing.size} of {_hash([self.drawing.sums])}")
            elif isinstance(each, PlannedBy):
                self.planned = each.stage.keys_in(self.chunks())
                choice.append(self.planned.digest())
            elif isinstance(each, MixedBy) and each.stage.needs_episodes(self):
                choice.append(_joined_values(self._whole, each.stage.episode))
        self._facts |= {TABLE_CHOICE: digest(choice)} if any(choice) else {}

    def _apply(self, storage: Storage | None, directives: Sequence[Directive]) -> list[str]:
        """Join, divide and filter, in the directives' order. Returns hashes of what that makes of the samples."""
        choice, tests = list[str](), list[_Test]()
        for each in directives:
            if isinstance(each, Where):
                tests.append(each)
            elif isinstance(each, Join) and storage:
                joined = open_join(storage, self._whole, each.options())
                matched = joined.undivided if isinstance(joined, JoinedRows) else joined
                tests += [(each, matched)] * (each.missing != "keep" and bool(matched.missing.any()))
                if isinstance(joined, JoinedRows):
                    choice += [*filter(None, self._narrow(tests)), self._divide(joined.base)]
                self._whole = joined
            elif isinstance(each, Segments):
                choice += filter(None, self._narrow(tests))
                segmented = Segmented(self._whole, each, self._kept)
                choice.append(self._divide(segmented))
                self._whole = segmented
        return choice + self._narrow(tests)

    def _divide(self, divided: Divided) -> str:
        """Keep the segments of the samples that are kept. The others' keep their places, for comparing editions."""
        self._masks = None if self._masks is None else list(divided.spread(self._masks))
        self.scatters = divided.scatters
        return divided.mark

    @property
    def check(self) -> str:
        """A short hash of which samples it has, and of how they are drawn and grouped. Empty if it has simply all."""
        return digest(self._facts)[:8] if self._facts else ""

    def _kept(self, parts: range) -> NDArray[np.bool_]:
        sizes = np.diff(self._whole.bounds[parts.start : parts.stop + 1]).tolist()
        if self._masks is None:
            return np.ones(sum(sizes), bool)
        return np.concatenate([np.unpackbits(self._masks[p], count=size) for p, size in zip(parts, sizes)]).view(bool)

    def _narrow(self, tests: list[_Test]) -> list[str]:
        """Apply each test to what those before it have kept, and use them up.

        If there were any, it returns a hash of the result, which is empty if all samples passed.
        """
        if not tests:
            return []
        whole, masks, dropped = self._whole, list[Any](), [0] * len(tests)
        for parts in chunks_of(whole):
            kept = self._kept(parts)
            for number, test in enumerate(tests):
                if not (columns := Columns(whole, parts, kept)).rows:
                    break
                passed = test.chosen(columns) if isinstance(test, Where) else _with_rows(*test, columns, parts, kept)
                if columns.rows == len(kept):
                    kept = passed.copy()
                else:
                    kept[np.flatnonzero(kept)] = passed
                dropped[number] += columns.rows - int(np.count_nonzero(passed))
            edges = whole.bounds[parts.start + 1 : parts.stop] - whole.bounds[parts.start]
            masks += map(np.packbits, np.split(kept, edges))
        for test, count in zip(tests, dropped):
            if count and not isinstance(test, Where):
                message = f"{count:,} samples have no row in {test[1].name}, and are left out."
                warnings.warn(message, ShardlineWarning, stacklevel=2)
        if any(dropped) and not any(mask.any() for mask in masks):
            warnings.warn(f"No sample of {whole.names[0]} and the other files is kept.", ShardlineWarning, stacklevel=2)
        self._masks = masks
        tests.clear()
        return [_hash(masks) if any(dropped) else ""]

    def chunks(self) -> Iterator[Columns]:
        """The columns of its samples."""
        every = (Columns(self._whole, parts, self._kept(parts)) for parts in chunks_of(self._whole))
        return (columns for columns in every if columns.rows)

    def stored_rows(self, part: int) -> Numbers:
        if self._masks is None:
            return super().stored_rows(part)
        latest = self._latest
        if latest[0] != part:
            latest = self._latest = (part, np.flatnonzero(np.unpackbits(self._masks[part]).view(bool)))
        return latest[1]

    def _rows(self, part: int, rows: Numbers) -> Numbers:
        return rows if self._masks is None else self.stored_rows(part)[rows]

    def describe(self) -> dict[str, Any]:
        return self._whole.describe() | self._facts

    def read(self, part: int, rows: Numbers) -> Reading:
        rows = self._rows(part, rows)
        if not (self.drawing and (rows[1:] == rows[:-1]).any()):
            return self._whole.read(part, rows)
        firsts = np.flatnonzero(np.diff(rows, prepend=-1))
        reading = self._whole.read(part, rows[firsts])
        return Reading(_repeated(reading, np.diff(firsts, append=len(rows))), reading.close)

    def expect(self, part: int, rows: Numbers) -> None:
        self._whole.expect(part, self._rows(part, rows))

    def close(self) -> None:
        self._whole.close()

    def keys(self, part: int, rows: Numbers) -> list[Any]:
        return self._whole.keys(part, self._rows(part, rows))

    def left_out(self, name: str | None, keys: set[Any]) -> set[Any]:
        """Those of some keys that it does not keep, in the parts of this name or else in all."""
        found = set[Any]()
        for part in (part for part, own in enumerate(self.names) if name in (own, None)):
            found |= keys.intersection(self._whole.keys(part, np.flatnonzero(~self._kept(range(part, part + 1)))))
        return found


def _check(whole: Catalog, storage: Storage | None, of_tables: Sequence[Directive]) -> None:
    first: Any = getattr(of_tables[0], "stage", of_tables[0]) if of_tables else None
    if first and (storage is None or whole.counts is None):
        raise UsageError(
            f"{first!r} works on a table before anything is read, so it needs shards with an index (shardline index "
            "URLS) or sl.parquet. Store other data with .write_shards(), or work while reading, as .select() does."
        )
    if whole.counts is None:
        raise UsageError(
            "A subset needs the keys before anything is read. Index the shards (shardline index URLS), "
            "or filter while reading with .select()."
        )


def _joined_values(catalog: Catalog, field: str) -> str:
    """A hash of a field's values, if a join adds it."""
    while isinstance(catalog, (Joined, Divided)):
        if isinstance(catalog, Joined) and field in catalog.fields:
            return digest(catalog.digests(field).tolist())
        catalog = catalog.base
    return ""


def _with_rows(join: Join, joined: Joined, columns: Columns, parts: range, kept: Any) -> NDArray[np.bool_]:
    present: NDArray[np.bool_] = joined.present(parts)[kept]
    if join.missing == "raise" and not present.all():
        raise DataError(
            f"{joined.name} has no row for {columns.sample(int(np.argmin(present)))}. Of all {joined.bounds[-1]:,} "
            f'samples, {joined.missing.sum():,} have none. Pass missing="drop" to leave them out, or missing="keep" '
            "to give them None."
        )
    return present


def _drawing(weigh: Weigh, weights: NDArray[np.float64]) -> Drawing:
    if not weights.any():
        raise UsageError(f"{weigh!r} gives no sample a weight above 0, so none can be drawn.")
    return Drawing.of(len(weights) if weigh.draws is None else int(weigh.draws), weights)


def _repeated(reading: Reading, copies: Numbers) -> Iterator[Run]:
    """Each sample so many times. A stage may change one in place, so they share nothing."""
    with closing(reading):
        for run in reading:
            own, copies = copies[: len(run.values)], copies[len(run.values) :]
            places = np.repeat(np.arange(len(own)), own).tolist()
            for start in range(0, len(places), _COPIES_AT_ONCE):
                some = places[start : start + _COPIES_AT_ONCE]
                values = [v if isinstance(v := run.values[at], DataError) else duplicate(v) for at in some]
                yield Run(values, [run.keys[at] for at in some], run.nbytes * len(some) // len(own), (), run.damaged)
