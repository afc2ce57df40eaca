"""What Parquet and Arrow files have in common: groups of rows, and the way pyarrow reaches their bytes."""

from __future__ import annotations

import copy
import difflib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from shardline.sources.errors import DataError, ShardlineError, UsageError
from shardline.sources.extras import require
from shardline.sources.formats.files import File
from shardline.sources.storage import ByteStream, Storage

Span = tuple[int, int]
FieldPath = tuple[str, ...]  # a column's name, and then those of fields in its structs


class Group(NamedTuple):
    """A row group or a record batch.

    Attributes:
        number: Its place in the file.
        nbytes: About how much its selected columns hold.
        spans: The byte ranges that are worth fetching ahead for it.
    """

    number: int
    rows: int
    nbytes: int
    spans: Sequence[Span]


class TableFile:
    """One file's groups, found when it is made, and a way to read each."""

    groups: list[Group]
    schema: Any  # of all its columns, also those that are not selected
    paths: list[FieldPath]  # of the selected columns; empty if all are

    def __init__(self, file: File, columns: Sequence[str] | None) -> None:
        self.file, self.columns = file, columns

    def batches(self, source: Source, group: Group, rows: int) -> Iterator[Any]:
        """The group's selected columns as record batches, of about `rows` rows where there is a choice."""
        pyarrow = require("pyarrow", "parquet")
        if self.columns is not None and not self.columns:
            for start in range(0, group.rows, rows):
                yield pyarrow.record_batch({"": pyarrow.nulls(min(rows, group.rows - start))}).select([])
            return
        for batch in self._stored(source, group, rows):
            if any(len(path) > 1 for path in self.paths):
                batch = pyarrow.record_batch([_field_at(batch, path) for path in self.paths], self.columns)
            yield batch

    def _stored(self, source: Source, group: Group, rows: int) -> Iterator[Any]:
        """`batches`, with the fields of structs still in those."""
        raise NotImplementedError

    def selecting(self, source: Source, columns: Sequence[str]) -> TableFile:
        """The same file and groups, with other columns selected."""
        other = copy.copy(self)
        other.columns = columns
        other._set_schema(self.schema)
        return other

    def _set_schema(self, schema: Any) -> None:
        self.schema = schema
        fields = named_fields(schema) if self.columns else {}
        check_columns(self.file.name, self.columns or (), list(fields))
        self.paths = [fields[column][0] for column in self.columns or ()]


def named_fields(schema: Any) -> dict[str, tuple[FieldPath, Any]]:
    """The path and type of each column, and of each field of a struct, as "meta.width". The shallowest has a name."""
    is_struct, named = require("pyarrow", "parquet").types.is_struct, {}
    found: list[tuple[FieldPath, Any]] = [((field.name,), field.type) for field in schema]
    for path, kind in found:
        if (name := ".".join(path)) not in named:
            named[name] = path, kind
        if is_struct(kind):
            found.extend(((*path, field.name), field.type) for field in kind)
    return named


def _field_at(batch: Any, path: FieldPath) -> Any:
    array = batch.column(path[0])
    for name in path[1:]:
        array = array.flatten()[array.type.get_all_field_indices(name)[0]]  # null where the struct is
    return array


def check_columns(table: str, wanted: Iterable[str], names: list[str]) -> None:
    """Raise if one of `wanted` is not among the `names` of the table's columns."""
    for column in wanted:
        if column not in names:
            folded = {name.lower(): name for name in names}
            nearest = difflib.get_close_matches(column.lower(), folded, 1)
            hint = f" Did you mean {folded[nearest[0]]!r}?" if nearest else ""
            raise UsageError(f"{table} has no column {column!r}.{hint} It has {names[:50]}.")


class Source:
    """A file for one reading. Remote `spans` start to arrive at once; other bytes are fetched on demand."""

    closed = False

    def __init__(self, storage: Storage, file: File, spans: Sequence[Span] = ()) -> None:
        self._storage, self._file, self._position = storage, file, 0
        self.is_local = storage.is_local(file.url)
        self._streams: dict[Span, ByteStream] = {
            span: storage.open(file.url, *span) for span in (() if self.is_local else spans)
        }
        self._arrived: dict[Span, bytes] = {}

    def for_pyarrow(self, *, mapped: bool = False) -> Any:
        """A pyarrow file. A local one is pyarrow's own, which its threads read without the GIL."""
        pyarrow = require("pyarrow", "parquet")
        if self.is_local:
            with self._storage.open(self._file.url) as stream:
                if stream.descriptor is not None:
                    native = (pyarrow.memory_map if mapped else pyarrow.OSFile)(f"/dev/fd/{stream.descriptor}")
                    self._file.check_size(native.size())
                    return native
        self.is_local = False
        return pyarrow.PythonFile(self, "r")

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._file.size or 0)[whence]
        return self._position

    def read(self, count: int) -> bytes:
        start, self._position = self._position, min(self._position + count, self._file.size or 0)
        for span, stream in self._streams.items():
            if span not in self._arrived:
                self._arrived[span] = stream.readall()
                self._file.check_size(stream.size)
                stream.close()
            if span[0] <= start and self._position <= span[1]:
                return self._arrived[span][start - span[0] : self._position - span[0]]
        return self._storage.read(self._file.url, start, self._position) if start < self._position else b""

    def close(self) -> None:
        for stream in self._streams.values():
            stream.close()
        self._streams, self._arrived = {}, {}


@contextmanager
def naming(place: str) -> Iterator[None]:
    """Turn pyarrow's complaints about data into a `DataError` that says where."""
    pyarrow = require("pyarrow", "parquet")
    try:
        yield
    except (ShardlineError, MemoryError):
        raise
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise DataError(f"{place} cannot be read; it may be damaged or cut short: {error}") from error
