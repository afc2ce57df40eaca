"""Read one of a table's files, whose format is told by its content: its ids, and the columns to join."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import closing
from itertools import chain
from typing import Any, NamedTuple

from shardline.sources import compression, listing
from shardline.sources.codecs.charset import SNIFF_BYTES, sniff_charset
from shardline.sources.errors import DataError, LimitError, ReadError, UsageError
from shardline.sources.extras import require
from shardline.sources.formats import open_jsonl
from shardline.sources.formats.column_types import common_type, converted
from shardline.sources.formats.files import KEYS_PER_FILE, File, impostor, list_files
from shardline.sources.formats.table_file import check_columns
from shardline.sources.formats.tables import is_columnar, open_table, read_groups
from shardline.sources.joins import text_tables
from shardline.sources.joins.ids import concatenated, ids_of_column, ids_of_values
from shardline.sources.joins.listing import Listing
from shardline.sources.joins.options import JoinOptions
from shardline.sources.storage import Storage


class Rows(NamedTuple):
    """Rows of a table: their ids, and an Arrow array for each column."""

    ids: Any
    columns: dict[str, Any]


def stacked(pieces: Sequence[Rows], places: Sequence[str]) -> Rows:
    """The rows of all `pieces`, which come from `places`. A column is null in a piece that lacks it."""
    pyarrow, columns = require("pyarrow", "parquet"), {}
    for name in dict.fromkeys(name for piece in pieces for name in piece.columns):
        arrays = [
            piece.columns.pop(name) if name in piece.columns else pyarrow.nulls(len(piece.ids)) for piece in pieces
        ]
        kind = common_type(name, {array.type: place for array, place in zip(arrays, places)})
        arrays = [converted(array, kind, name, place) for array, place in zip(arrays, places)]
        columns[name] = arrays[0] if len(arrays) == 1 else pyarrow.concat_arrays(arrays)
    return Rows(concatenated([piece.ids for piece in pieces]), columns)


class Tables:
    """The files of one table. Several threads may read them.

    Attributes:
        on: The column of ids, once a file has been read.
        seen: The names of all columns in the files that have been read.
        as_text: The CSV columns whose cells are to stay text.
    """

    def __init__(self, storage: Storage, files: Listing, options: JoinOptions) -> None:
        self.files, self.on = files, options.id_columns[0]
        self.seen: dict[str, None] = {}
        self.as_text: set[str] = set()
        self._storage, self._options = storage, options

    def read(self, number: int, wanted: Sequence[str] | None) -> Rows:
        """The rows of one file, with the `wanted` columns, or with all but the ids."""
        ((file, head),) = list_files(self._storage, [self.files.urls[number]], ("",), lambda *both: both)
        if not file.plain:
            with self._content(file) as content:
                head = bytes(content.piece()[:SNIFF_BYTES])
        if is_columnar(head):
            return self._columnar(file, head, wanted)
        if not head.startswith(b"PK") and (problem := compression.unsupported(head) or impostor(head)):
            tar = "a tar archive. To join shards, end their names in .tar."
            raise DataError(f"{file.name} is {tar if problem.startswith('a tar') else problem.rstrip('.') + '.'}")
        encoding, mark = sniff_charset(head)
        if listing.is_json(head[mark:].decode(encoding, "replace")) and (rows := self._json_lines(file, wanted)):
            return rows
        return self._saved(file, wanted)

    def _content(self, file: File) -> compression.Decompressed:
        return compression.Decompressed(self._storage.open(file.url), file.name, limits=self._storage.limits)

    def _choose(self, file: File, names: list[str], wanted: Sequence[str] | None) -> tuple[str, list[str]]:
        """Which of a file's columns holds the ids, and which of them are read."""
        on = next((name for name in self._options.id_columns if name in names), None)
        if on is None:
            check_columns(file.name, [self._options.on] if self._options.on else [], names)
            raise UsageError(
                f'{file.name} has no column "key" or "__key__". Pass the one that names the samples as on=. '
                f"It has {names[:50]}."
            )
        self.on = on
        self.seen.update(dict.fromkeys(names))
        return on, [name for name in names if (name != on if wanted is None else name in wanted)]

    def _columnar(self, file: File, head: bytes, wanted: Sequence[str] | None) -> Rows:
        pyarrow, table = require("pyarrow", "parquet"), open_table(self._storage, file, head, None)
        on, names = self._choose(file, table.schema.names, wanted)
        check_columns(file.name, wanted or (), table.schema.names)
        if twice := [name for name in (on, *names) if table.schema.names.count(name) > 1]:
            raise DataError(f"{file.name} has two columns named {twice[0]!r}. Rename one.")
        batches = read_groups(self._storage, table, list(dict.fromkeys([on, *names])), range(len(table.groups)))

        def column(name: str) -> Any:
            kind = common_type(name, {table.schema.field(name).type: file.name})
            return pyarrow.chunked_array([converted(batch[name], kind, name, file.name) for batch in batches], kind)

        ids = ids_of_column(column(on), f"The column {on!r} of {file.name}")
        return Rows(ids, {name: column(name).combine_chunks() for name in names})

    def _json_lines(self, file: File, wanted: Sequence[str] | None) -> Rows | None:
        """Stream well-formed JSON Lines. None for other JSON, which `_saved` reads or names the fault of."""
        pieces, on = [], None
        try:
            catalog = open_jsonl(self._storage, [file.url], part_bytes=KEYS_PER_FILE, limits=self._storage.limits)
            with closing(catalog.scan(0, 0)) as reading:
                for run in reading:
                    if set(map(type, run.values)) != {dict}:
                        return None
                    names = list(dict.fromkeys(chain.from_iterable(run.values)))
                    chosen, names = self._choose(file, names, wanted)
                    if chosen != (on := on or chosen):
                        return None
                    pieces.append(_of_objects(run.values, on, names, file, lambda _: file.name))
            return stacked(pieces, [file.name] * len(pieces))
        except (ReadError, LimitError):
            raise
        except (DataError, UsageError):
            return None

    def _saved(self, file: File, wanted: Sequence[str] | None) -> Rows:
        """CSV or JSON as people save it, read whole."""
        with self._content(file) as content:
            data = b"".join(iter(lambda: bytes(content.piece()), b""))
        expected = {name.lower() for name in (*self._options.id_columns, *(self._options.wanted or ()))}
        rows = listing.read_rows(data, file.name, expected, text_tables.is_number)
        if not rows:
            return Rows(concatenated([]), {})
        objects, separator = [row.values for row in rows], rows[0].separator
        all_names = list(dict.fromkeys(chain.from_iterable(objects)))
        on, names = self._choose(file, all_names, wanted)

        def where(number: int) -> str:
            return f"{file.name}, {rows[number].where}"

        if not separator:
            return _of_objects(objects, on, names, file, where)
        check_columns(file.name, wanted or (), all_names)
        pyarrow, columns = require("pyarrow", "parquet"), {}
        for name in names:
            cells = [each.get(name) or None for each in objects]
            is_text = name == on or name in self.as_text
            columns[name] = (
                pyarrow.array(cells, pyarrow.large_string())
                if is_text
                else text_tables.csv_column(cells, separator, name, where)
            )
        return Rows(ids_of_values([each.get(on) or None for each in objects], file.name), columns)


def _of_objects(
    objects: list[dict[str, Any]], on: str, names: Iterable[str], file: File, where: text_tables.Where
) -> Rows:
    ids = ids_of_values([each.get(on) for each in objects], f"The column {on!r} of {file.name}")
    return Rows(
        ids, {name: text_tables.json_column([each.get(name) for each in objects], name, where) for name in names}
    )
