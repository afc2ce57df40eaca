"""Parquet and Arrow files, divided by row group or record batch."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from shardline.sources.arguments import check_choice, check_count
from shardline.sources.catalog import Catalog, Known, Reading, Run
from shardline.sources.errors import DataError, UsageError
from shardline.sources.extras import require
from shardline.sources.formats.arrow_file import FILE_MAGIC, STREAM_MAGIC, ArrowFile, ArrowStream
from shardline.sources.formats.base import Format
from shardline.sources.formats.column_types import common_type, converted
from shardline.sources.formats.columns import column_batches
from shardline.sources.formats.files import KEYS_PER_FILE, File, describe_files, impostor, list_files
from shardline.sources.formats.parquet_file import ParquetFile
from shardline.sources.formats.partitions import Located, find_tables, partition_columns
from shardline.sources.formats.table_file import Group, Source, TableFile, named_fields, naming
from shardline.sources.hashing import Numbers, digest
from shardline.sources.shards.background import concurrently
from shardline.sources.storage import Storage, Urls

SUFFIXES = (".parquet", ".parq", ".pq", ".arrow", ".arrows", ".feather", ".ipc")
_KINDS = {b"PAR1": ParquetFile, FILE_MAGIC: ArrowFile, STREAM_MAGIC: ArrowStream}
# A row as Python objects takes several times the room that it does in columns. Columns are read fastest
# a whole row group at a time.
_ROW_RUN_BYTES, _BATCH_RUN_BYTES = 1 << 18, 1 << 25
_KEPT_FOOTER_BYTES = 16 << 20


@dataclass(frozen=True, kw_only=True)
class Parquet(Format):
    """The rows of Parquet or Arrow files, as dicts. The pipeline is countable. Needs the extra `parquet`.

    Args:
        urls: As for `sl.shards`. A folder gives its .parquet, .parq, .pq, .arrow, .arrows, .feather and .ipc files.
            If it has none itself, its subfolders are searched.
        columns: The columns to give, in this order. No others are fetched, except from an Arrow stream.
            "meta.width" is a field of the struct `meta`, unless a column has that very name.
        batch_rows: Give dicts of columns of this many rows, which is far faster than rows. The last of each
            row group has the remainder. Numbers and booleans are NumPy arrays; any other column is a list,
            as is one that has a null in that batch.
        partitions: Whether folders such as `year=2024` give columns. By default, those below a folder that you
            name do. True also takes them from the folders that files and patterns lie in.
        options: As for `sl.lines`.

    >>> import pyarrow, pyarrow.parquet
    >>> pyarrow.parquet.write_table(pyarrow.table({"n": [1, 2, 3]}), "table.parquet")
    >>> [batch["n"].tolist() for batch in sl.parquet("table.parquet", batch_rows=2)]
    [[1, 2], [3]]
    """

    columns: Sequence[str] | None = None
    batch_rows: int | None = None
    partitions: bool | None = None

    suffixes = SUFFIXES

    def __post_init__(self) -> None:
        check_count("batch_rows", 1 if self.batch_rows is None else self.batch_rows)
        check_choice("partitions", self.partitions, [None, True, False])

    def open(self, storage: Storage, urls: Urls, known: Known | None) -> Catalog:
        return open_parquet(storage, urls, **vars(self))


def open_parquet(
    storage: Storage,
    urls: Urls,
    *,
    columns: Sequence[str] | None = None,
    batch_rows: int | None = None,
    partitions: bool | None = None,
) -> Catalog:
    """List Parquet files, and Arrow files and streams, which are told apart by content. Counts are exact.

    A sample is a row, as a dict of Python values. A large Parquet row group is streamed. An Arrow record
    batch that is remote or compressed is held whole.

    Args:
        storage: Where the bytes come from.
        urls: Of a folder, the files that end in .parquet, .parq, .pq, .arrow, .arrows, .feather or .ipc.
        columns: The columns to give, in this order. No others are fetched, except from an Arrow stream.
        batch_rows: Make each sample a dict of columns of this many rows; the last of each row group has
            the remainder. Numbers and booleans are writable NumPy arrays, with a further axis for a list
            of fixed size. Other lists of numbers are lists of arrays. Any other column is a list of Python
            values, as is one that has a null in that batch: an integer never turns into a float.
        partitions: As for `sl.parquet`.
    """
    if batch_rows is not None and (not isinstance(batch_rows, int | np.integer) or batch_rows < 1):
        raise UsageError(f"batch_rows must be a whole number from 1 up, not {batch_rows!r}.")
    if columns is not None:
        columns = [columns] if isinstance(columns, str) else list(dict.fromkeys(columns))
        if not columns:
            raise UsageError("columns is empty. Name at least one, or pass None for all.")
    require("pyarrow", "parquet")
    room, found = [_KEPT_FOOTER_BYTES], find_tables(storage, urls, SUFFIXES, partitions)
    from_folders = partition_columns(found)

    def inspect(file: File, head: bytes) -> TableFile:
        table = open_table(storage, file, head, columns and [name for name in columns if name not in from_folders])
        stored = columns and [name for name in columns if name not in from_folders or name in table.schema.names]
        if stored != table.columns:  # A file's own column wins over its folder's.
            with naming(file.name):
                table = table.selecting(Source(storage, file), stored or [])
        if isinstance(table, ParquetFile):
            room[0] -= table.footer.serialized_size
            table.footer = table.footer if room[0] >= 0 else None
        return table

    return _Tables(storage, list_files(storage, found, None, inspect), columns, batch_rows, found, from_folders)


def open_table(storage: Storage, file: File, head: bytes, columns: Sequence[str] | None) -> TableFile:
    """The Parquet or Arrow file that starts with `head`."""
    if not file.plain:
        if storage.seekable(file.url):
            storage.stat(file.url)  # raises if the file is missing
        raise UsageError(
            f"{file.name} is compressed as a whole, or is a stream of unknown size, "
            "but a table is read by byte range. Save it as a plain file first."
        )
    for magic, kind in _KINDS.items():
        if head.startswith(magic):
            with naming(file.name):
                table: TableFile = kind(Source(storage, file), file, columns)
                return table
    problem = impostor(head) or (f"not Parquet or Arrow: it starts {head[:16]!r}." if head else "empty.")
    raise DataError(f"{file.name} is {problem}")


def is_columnar(head: bytes) -> bool:
    """Whether the file that starts so is Parquet or Arrow."""
    return head.startswith(tuple(_KINDS))


def read_groups(storage: Storage, table: TableFile, columns: Sequence[str], numbers: Iterable[int]) -> list[Any]:
    """Some columns of some groups, as record batches. No other columns are fetched, except from an Arrow stream."""
    with naming(table.file.name):
        table = table.selecting(Source(storage, table.file), columns)

    def read(group: Group) -> list[Any]:
        source = Source(storage, table.file, group.spans)
        with naming(f"{table.file.name}, row group {group.number}"), closing(source):
            batches = list(table.batches(source, group, group.rows))
            if sum(map(len, batches)) != group.rows:
                raise ValueError(f"it does not hold the {group.rows:,} rows that the footer gives")
            return batches

    groups = [table.groups[number] for number in numbers if table.groups[number].rows]
    each = map(read, groups) if storage.is_local(table.file.url) else concurrently(read, groups)
    return [batch for batches in each for batch in batches]


class _Tables(Catalog):
    """A cursor is the number of samples that the part has given."""

    counts: Numbers

    def __init__(
        self,
        storage: Storage,
        tables: list[TableFile],
        columns: Sequence[str] | None,
        batch_rows: int | None,
        urls: list[Located],
        from_folders: dict[str, Any],
    ) -> None:
        self._from_folders, self._is_searched = from_folders, any(url.is_searched for url in urls)
        self._storage, self._columns, self._files = storage, columns, [table.file for table in tables]
        self._batched, self._unit = batch_rows is not None, int(batch_rows or 1)
        self._parts = []
        for table in tables:
            key = table.file.first_key
            for group in table.groups:
                if group.rows:
                    self._parts.append((table, group, key))
                key += group.rows
        self.names = [table.file.name for table, _, _ in self._parts]
        self.counts = np.array([-(-group.rows // self._unit) for _, group, _ in self._parts], np.int64)
        self.urls = urls
        self.nbytes = sum(file.size or 0 for file in self._files)
        # A file's size says little of a sample's: it is compressed, and may have columns that are not read.
        self.sample_bytes = sum(group.nbytes for _, group, _ in self._parts) // max(int(self.counts.sum()), 1)

    def describe(self) -> dict[str, Any]:
        rows = [group.rows for _, group, _ in self._parts]
        # States from before folders gave columns must still fit what patterns name.
        folders = [[name, values.to_pylist()] for name, values in self._from_folders.items() if self._is_searched]
        return {
            "format": "table",
            **describe_files(self._files),
            "rows": sum(rows),
            "groups": digest(rows),
            "columns": self._columns and digest(self._columns),
            "batch_rows": self._unit if self._batched else None,
            **({"partitions": digest(folders)} if folders else {}),
        }

    def _constants(self, table: TableFile) -> dict[str, Any]:
        """The values, as pyarrow's scalars, that a file has from its folders."""
        number = table.file.first_key // KEYS_PER_FILE
        return {name: values[number] for name, values in self._from_folders.items() if name not in table.schema.names}

    def keys(self, part: int, rows: Numbers) -> list[Any]:
        return list((self._parts[part][2] + rows * self._unit).tolist())

    def column_names(self) -> list[str]:
        return [] if self._batched else list(self._types)

    @cached_property
    def _types(self) -> dict[str, dict[Any, str]]:
        """For each column: its types, each with a file in which it has that type."""
        types: dict[str, dict[Any, str]] = {}
        for table in dict.fromkeys(table for table, _, _ in self._parts):
            kinds = {name: kind for name, (_, kind) in named_fields(table.schema).items()}
            for name, kind in (kinds | {name: value.type for name, value in self._constants(table).items()}).items():
                types.setdefault(name, {}).setdefault(kind, table.file.name)
        return types

    def column(self, name: str, parts: range) -> Any:
        pyarrow, kind = require("pyarrow", "parquet"), common_type(name, self._types[name])
        files: dict[TableFile, list[Group]] = {}
        for table, group, _ in map(self._parts.__getitem__, parts):
            files.setdefault(table, []).append(group)

        def read(table: TableFile) -> list[Any]:
            if name in (constants := self._constants(table)):
                return [pyarrow.repeat(constants[name].cast(kind), group.rows) for group in files[table]]
            if name not in named_fields(table.schema):
                return [pyarrow.nulls(group.rows, kind) for group in files[table]]
            batches = read_groups(self._storage, table, [name], [group.number for group in files[table]])
            return [converted(batch[name], kind, name, table.file.name) for batch in batches]

        local = all(self._storage.is_local(table.file.url) for table in files)
        each = map(read, files) if local else concurrently(read, list(files))
        return pyarrow.chunked_array([chunk for chunks in each for chunk in chunks], kind)

    def read(self, part: int, rows: Numbers) -> Reading:
        return self._reading(part, np.asarray(rows, np.int64), with_cursors=False)

    def scan(self, part: int, cursor: int) -> Reading:
        return self._reading(part, np.arange(cursor, self.counts[part]), with_cursors=True)

    def _reading(self, part: int, wanted: Numbers, *, with_cursors: bool) -> Reading:
        if not len(wanted):
            return Reading(iter(()))
        table, group, _ = self._parts[part]
        source = Source(self._storage, table.file, group.spans)
        return Reading(self._runs(source, part, wanted, with_cursors), source.close)

    def _runs(self, source: Source, part: int, wanted: Numbers, with_cursors: bool) -> Iterator[Run]:
        table, group, _ = self._parts[part]
        budget = _BATCH_RUN_BYTES if self._batched else _ROW_RUN_BYTES
        # A footer understates repeated strings, so the rows are capped as well.
        samples = max(1, min(budget * group.rows // max(group.nbytes, 1), budget // 32) // self._unit)
        rows = min(samples * self._unit, group.rows)
        constants = [pair for pair in self._constants(table).items() if pair[0] in (self._columns or pair[:1])]
        with naming(f"{table.file.name}, row group {group.number}"), closing(source):
            for number, batch in enumerate(_regular(table.batches(source, group, rows), rows, group.rows)):
                first = number * samples
                low, high = np.searchsorted(wanted, [first, first + samples])
                if low < high:
                    chosen = wanted[low:high]
                    for name, value in constants:
                        batch = batch.append_column(name, require("pyarrow", "parquet").repeat(value, len(batch)))
                    nbytes = batch.nbytes * len(chosen) // -(-len(batch) // self._unit)
                    cursors = (chosen + 1).tolist() if with_cursors else ()
                    yield Run(self._values(batch, chosen - first), self.keys(part, chosen), nbytes, cursors)
                if high == len(wanted):
                    return
            raise ValueError(f"it ends before sample {wanted[-1]}")

    def _values(self, batch: Any, chosen: Numbers) -> list[Any]:
        if self._columns and batch.schema.names != self._columns:
            batch = batch.select(self._columns)
        if self._batched:
            return column_batches(batch, (chosen * self._unit).tolist(), self._unit)
        successive = bool((np.diff(chosen) == 1).all())
        return list((batch.slice(chosen[0], len(chosen)) if successive else batch.take(chosen)).to_pylist())


def _regular(batches: Iterator[Any], rows: int, total: int) -> Iterator[Any]:
    """Batches of exactly `rows` rows, and then the remainder of `total`."""
    held: Any = ()
    for batch in batches:
        held = batch if not held else require("pyarrow", "parquet").concat_batches([held, batch])
        while total and len(held) >= (count := min(rows, total)):
            whole = len(held) == count
            yield held if whole else held.slice(0, count)
            held, total = () if whole else held.slice(count), total - count
