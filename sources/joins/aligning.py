"""Put a table's columns into the order of the samples: shard by shard where files pair up, and else all at once."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from shardline.sources.errors import DataError, ShardlineWarning, UsageError
from shardline.sources.extras import require
from shardline.sources.formats.column_types import MixedTypesError, common_type, converted
from shardline.sources.formats.table_file import check_columns
from shardline.sources.joins.ids import concatenated, shown
from shardline.sources.joins.matching import Form, Match, best_match, edited, forms_for, near_misses
from shardline.sources.joins.options import JoinOptions
from shardline.sources.joins.pairing import pair
from shardline.sources.joins.sample_ids import SampleIds
from shardline.sources.joins.spool import Spool
from shardline.sources.joins.store import PRESENT, ROWS
from shardline.sources.joins.tables import Rows, Tables, stacked
from shardline.sources.shards.background import concurrently
from shardline.sources.storage import redact

T = TypeVar("T")

_AT_ONCE = 8  # files in memory together
_WORTH_A_THREAD = 2000  # samples in a file
_SEARCHED_ROWS = 1 << 20


class Aligner:
    """Works out an alignment, and holds it on disk. All the attributes are set by `run`.

    Attributes:
        types: Each column's type, which is known only once all files have been read.
        missing: For each part, how many samples have no row.
        lengths: For each part, how many values it has in a column of the table.
        pairs: For each of the samples' files, the table file with its rows, or -1. None if all were matched at once.
    """

    def __init__(self, samples: SampleIds, tables: Tables, options: JoinOptions) -> None:
        self._samples, self._tables, self._options = samples, tables, options
        self._names = [samples.base.names[parts[0]] for parts in samples.files]
        self._table_names = list(map(redact, tables.files.urls))
        self._spool = Spool()
        self._exact = False
        # On small local files, threads would only wait for each other.
        is_local = not any("://" in url for url in (*samples.base.urls, *tables.files.urls))
        is_small = samples.match is None and max(samples.counts, default=0) < _WORTH_A_THREAD
        self._map: Callable[..., Iterator[Any]] = map if is_local and is_small else concurrently
        self._found: list[dict[str, tuple[Any, str]]] = []  # for each part: its columns' types, and their origin
        self.types: dict[str, Any] = {}
        self.missing = [0] * len(samples.counts)
        self.lengths = list(samples.counts)
        self._strays: dict[int, Any] = {}  # with many=True, for each table file: the ids that its own shard lacks
        self._near: dict[int, Any] = {}  # likewise, for each match: those that look meant for a sample
        self.pairs: list[int] | None = None

    @property
    def _forms(self) -> Sequence[Form]:
        return [form for form in forms_for(self._tables.on) if not self._exact or form.of_rows == form.of_samples]

    def _each(self, function: Callable[[int], T], numbers: Sequence[int]) -> Iterator[T]:
        for start in range(0, len(numbers), _AT_ONCE):
            yield from self._map(function, numbers[start : start + _AT_ONCE])

    def close(self) -> None:
        self._spool.close()

    def run(self) -> None:
        while True:
            try:
                return self._align()
            except MixedTypesError as error:  # Cells that look like numbers in one CSV file may be text in the next.
                if error.column in self._tables.as_text:
                    raise
                self._tables.as_text.add(error.column)

    def ids(self, file: int) -> Any:
        """The ids of the samples in one of their files, which are read only once."""
        if file not in self._spool:
            self._spool.put(file, self._samples.read(self._samples.files[file]))
        return self._spool.get(file)

    def arrays(self, column: str) -> Iterator[Any]:
        """For each part, its samples' values in one of the columns."""
        pyarrow, kind = require("pyarrow", "parquet"), self.types[column]
        for part, count in enumerate(self.lengths):
            if column in self._found[part]:
                yield converted(self._spool.get((column, part)), kind, column, self._found[part][column][1])
            else:
                yield pyarrow.nulls(count, kind)

    def _align(self) -> None:
        self._found = [{} for _ in self.missing]
        pairs = self.pairs = pair(self._names, self._tables.files.urls)
        if max(pairs) < 0:
            self._align_all()
        else:
            forms = set(self._each(partial(self._align_pair, pairs), range(len(pairs)))) - {None}
            if Form() in forms and any(form and form.of_rows and not form.of_samples for form in forms):
                # Some files spell the ids as they are, so the near misses in the others are other ids.
                self._exact = True
                self._align()
                return
            used = [form for form in forms if form is not None] or self._forms
            if self._have_strayed(used) if self._options.many else any(self.missing) and self._are_elsewhere(used):
                self._align_all(pairs)
        if sum(self.missing) == sum(self._samples.counts) > 0:
            raise self._no_match(max(0, next((number for number in pairs if number >= 0), 0)))
        if self._tables.seen:
            check_columns(self._tables.files.name, self._options.wanted or (), list(self._tables.seen))
        found: dict[str, dict[Any, str]] = {name: {} for name in self._options.wanted or ()}
        for columns in self._found:
            for name, (kind, place) in columns.items():
                found.setdefault(name, {}).setdefault(kind, place)
        self.types = {name: common_type(name, types) for name, types in found.items()}
        if len(near := concatenated([self._near[file] for file in sorted(self._near)])):
            message = (
                f"{len(near):,} rows of {self._tables.files.name} match no sample and are passed over, but look meant "
                f"for one, such as {shown(near)}. Spell the column {self._tables.on!r} alike in all rows, in the "
                "samples' case, and with or without an extension."
            )
            warnings.warn(message, ShardlineWarning, stacklevel=2)

    def _align_pair(self, pairs: list[int], file: int) -> Form | None:
        """Match one file of samples with its own table. Return the form of its ids, if any matched."""
        number, ids = pairs[file], self.ids(file)
        rows = self._tables.read(number, self._options.wanted) if number >= 0 else Rows(concatenated([]), {})
        match = best_match(ids, rows.ids, self._forms)
        self._check(match, ids, np.broadcast_to(file, len(ids)), np.broadcast_to(number, len(rows.ids)))
        self._keep(self._samples.files[file], rows, match, self._table_names[number])
        if self._options.many and number >= 0:
            self._strays[number] = rows.ids.filter(match.of_rows < 0).drop_null().unique()
            self._near[file] = near_misses(ids, rows.ids, match)
        return match.form if match.rows_each.any() else None

    def _are_elsewhere(self, forms: Sequence[Form]) -> bool:
        """Whether any file has a row for a sample that its own file lacks. Only their ids are held in memory."""
        pyarrow, compute = require("pyarrow", "parquet"), require("pyarrow.compute", "parquet")
        lacking = []
        for file, parts in enumerate(self._samples.files):
            if any(self.missing[part] for part in parts):
                present = pyarrow.concat_arrays([self._spool.get((PRESENT, part)) for part in parts])
                lacking.append(self.ids(file).filter(compute.invert(present)).drop_null())
        ids, held, count = concatenated(lacking), [], 0
        numbers = range(len(self._table_names) if len(ids) else 0)
        for number, rows in zip(numbers, self._each(lambda number: self._tables.read(number, []), numbers)):
            held.append(rows.ids)
            count += len(rows.ids)
            if count >= max(len(ids), _SEARCHED_ROWS) or number == numbers[-1]:  # Each search hashes `ids` anew.
                theirs, held, count = concatenated(held), [], 0
                for form in forms:
                    if compute.is_in(edited(theirs, form.of_rows), value_set=edited(ids, form.of_samples)).true_count:
                        return True
        return False

    def _have_strayed(self, forms: Sequence[Form]) -> bool:
        """Whether any sample has rows in a file other than its own, as when a table was cut by its number of rows."""
        compute = require("pyarrow.compute", "parquet")
        unpaired = [number for number in range(len(self._table_names)) if number not in self._strays]
        others = self._each(lambda number: self._tables.read(number, []).ids.drop_null().unique(), unpaired)
        strays, held, count = concatenated([*self._strays.values(), *others]), [], 0
        for file in range(len(self._names) if len(strays) else 0):
            held.append(self.ids(file))
            count += len(held[-1])
            if count >= max(len(strays), _SEARCHED_ROWS) or file == len(self._names) - 1:
                ours, held, count = concatenated(held), [], 0
                for form in forms:
                    if compute.is_in(edited(ours, form.of_samples), value_set=edited(strays, form.of_rows)).true_count:
                        return True
        return False

    def _align_all(self, pairs: list[int] | None = None) -> None:
        """Match all samples with all rows, unless there are `pairs` and an id means something else in each."""
        each_ids = list(self._each(self.ids, range(len(self._names))))
        files = np.repeat(np.arange(len(each_ids), dtype=np.int32), list(map(len, each_ids)))
        ids, wanted = concatenated(each_ids), self._options.wanted
        del each_ids
        numbers = range(len(self._table_names))
        pieces = list(self._each(lambda number: self._tables.read(number, [] if pairs else wanted), numbers))
        tables = np.repeat(np.arange(len(pieces), dtype=np.int32), [len(piece.ids) for piece in pieces])
        rows = stacked(pieces, self._table_names)
        del pieces
        match = best_match(ids, rows.ids, self._forms)
        if pairs:
            if self._are_local(match, files, tables, pairs):
                return
            rows = stacked(
                list(self._each(lambda number: self._tables.read(number, wanted), numbers)), self._table_names
            )
        self._check(match, ids, files, tables)
        self.pairs = None
        self._near = {0: near_misses(ids, rows.ids, match)} if self._options.many else {}
        self._keep(range(len(self.missing)), rows, match, self._tables.files.name)

    def _are_local(self, match: Match, files: Any, tables: Any, pairs: list[int]) -> bool:
        """Whether ids seem to count within each file, so that another file's row is another sample's."""
        repeats, found = match.repeats(), match.rows_each > 0
        in_several_shards = bool((files[repeats] != files[match.of_samples[repeats]]).any())
        in_several_tables = bool((tables[match.rows(False)[found]] != tables[match.rows(True)[found]]).any())
        if in_several_shards:  # Samples may share a class or a speaker, but not a key.
            return self._samples.match is None or in_several_tables
        # A table without a shard may belong to a shard that is left out, and whose keys are the same.
        unpaired = sorted(set(range(len(self._table_names))) - set(pairs))
        if self._options.many and in_several_tables and unpaired:
            if len(others := np.intersect1d(tables[match.of_rows >= 0], unpaired)):
                raise DataError(
                    f"{self._table_names[others[0]]} is named after no shard, but has rows with some samples' keys. "
                    "If they belong to a shard that is left out, leave this file out too. If they belong to these "
                    "samples, save the table as one file, or under names that are unlike the shards'."
                )
            return False
        return in_several_tables and bool(unpaired)

    def _check(self, match: Match, ids: Any, files: Any, tables: Any) -> None:
        """Raise if a row or a sample is in doubt. `files` and `tables` tell where each sample and row is from."""
        repeats = match.repeats()
        if self._samples.match is None and len(repeats := repeats[match.rows_each[repeats] > 0]):
            first, second = (self._names[files[at]] for at in (match.of_samples[repeats[0]], repeats[0]))
            raise DataError(
                f"The key {shown(ids, repeats[0])} names a sample in {first} and another in {second}, so it is not "
                f"known whose row {self._tables.files.name} holds. Give each shard a table with its name, or compare "
                "a unique id with match=."
            )
        refuses = self._options.duplicates == "raise" and not self._options.many
        if refuses and len(twice := np.flatnonzero(match.rows_each > 1)):
            rows = np.flatnonzero(match.of_rows == match.of_samples[twice[0]])[:2]
            places = [
                f"{self._table_names[tables[row]]}, row {row - tables.searchsorted(tables[row]) + 1:,}" for row in rows
            ]
            raise DataError(
                f"The table has several rows for {shown(ids, twice[0])}: {places[0]}, and {places[1]} (samples like "
                f'it: {len(twice):,}). Remove the extra rows, or pass duplicates="first" or "last". To make a '
                "sample of each row, pass many=True."
            )

    def _keep(self, parts: range, rows: Rows, match: Match, origin: str) -> None:
        pyarrow, options = require("pyarrow", "parquet"), self._options
        counts = self._samples.counts[parts.start : parts.stop]
        edges = np.cumsum(counts)[:-1]
        chosen = match.all_rows(counts) if options.many else np.split(match.rows(options.duplicates == "last"), edges)
        for part, own, each in zip(parts, chosen, np.split(match.rows_each, edges)):
            indices, absent = pyarrow.array(own, mask=own < 0), each == 0
            arrays = {name: column.take(indices) for name, column in rows.columns.items()}
            arrays[PRESENT] = pyarrow.array(~absent)
            if options.many:
                arrays[ROWS], self.lengths[part] = pyarrow.array(each, pyarrow.uint32()), len(own)
            for name, array in arrays.items():
                self._spool.put((name, part), array)
            self._found[part] = {name: (array.type, origin) for name, array in arrays.items()}
            self.missing[part] = int(absent.sum())

    def _no_match(self, table: int) -> UsageError:
        match, name = self._samples.match, self._tables.files.name
        ours = next(filter(None, (shown(self.ids(file)) for file in range(len(self._names)))), None)
        if ours is None:
            return UsageError(
                f'No sample has {match!r}. match= takes a field such as "txt", a place in one such as "json.uid", '
                f"or one of the columns {self._samples.base.column_names()[:50]}."
            )
        numbers = [table, *range(len(self._table_names))]
        theirs = next(filter(None, (shown(self._tables.read(number, []).ids) for number in numbers)), None)
        if theirs is None:
            return UsageError(f"{name} has no rows with a value in the column {self._tables.on!r}. Is it complete?")
        return UsageError(
            f"No row of {name} matches a sample: its column {self._tables.on!r} has values such as {theirs}, and the "
            f"samples' {repr(match) if match else 'key'} is such as {ours}. Name the table's column with on=, and "
            "what it is compared with in the sample with match=."
        )
