"""CSV and TSV as a source. A quoted newline hides where rows start, so without an index a file is one part."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from typing import Any

from shardline.sources.arguments import check_choice, check_count, check_index
from shardline.sources.catalog import Catalog, Known, Reading, Run
from shardline.sources.errors import ShardlineWarning, UsageError
from shardline.sources.formats.base import Format
from shardline.sources.formats.content import Content, ScannedCatalog, skip
from shardline.sources.formats.delimited_cells import TYPES
from shardline.sources.formats.delimited_sheet import TOP_BYTES, Sheet, SheetOptions
from shardline.sources.formats.files import list_files, with_compressed
from shardline.sources.formats.newlines import normal_encoding, split_lines, whole_lines
from shardline.sources.formats.offsets import with_index
from shardline.sources.storage import Storage, Urls


@dataclass(frozen=True, kw_only=True)
class Csv(SheetOptions, Format):
    """The rows of CSV or TSV files, as dicts by column name. Cells are strings, unless `types` says otherwise.

    The separator, the encoding and the header are told from each file's first rows. Readers divide the files, and a
    resume goes to a byte offset. Once they are indexed, there is a `len()`, and rows are shuffled in blocks.

    Args:
        urls: As for `sl.shards`. A folder gives its .csv and .tsv files, compressed or not.
        columns: The columns to keep. By default, all.
        types: By column: `int`, `float`, `bool` or their names, or any function of the cell. An empty cell gives None.
        separator: One character. By default a comma, a semicolon, a tab or "|", or what a "sep=" line names.
        header: The number of the line that names the columns, from 1. For files with no header, a list of names.
        encoding: For files without a byte order mark. None tells UTF-8, UTF-16 and, with a warning, Windows-1252.
        decimal: The decimal mark, "." or ",". By default a number that can be read both ways is an error.
        quoted: False takes quotes as plain text, as many TSV files need.
        multiline: Whether a quoted cell may hold line breaks. None allows it, but warns if its lines look like rows.
        pad: Fill a row that has too few cells with empty ones. By default it is an error.
        keep_blank: Keep rows whose cells are all empty. An empty line is never a row.
        row_bytes: A quote that is still open after so many bytes is an error.
        index: Where `shardline index` has put the index: True for beside the files, or a folder. False uses none.
        options: As for `sl.lines`.

    >>> import pathlib
    >>> _ = pathlib.Path("scores.csv").write_text('name;score\\nAda;1,5\\n"Bo; Jr.";\\n')
    >>> list(sl.csv("scores.csv", types={"score": float}))
    [{'name': 'Ada', 'score': 1.5}, {'name': 'Bo; Jr.', 'score': None}]
    """

    index: bool | str | os.PathLike[str] = True

    suffixes = with_compressed(".csv", ".tsv")

    def __post_init__(self) -> None:
        if self.columns is not None and not _are_names(self.columns):
            raise UsageError(f"columns is a list of different names, not {self.columns!r}.")
        is_line = type(self.header) is int and self.header > 0
        if not (self.header is None or is_line or _are_names(self.header)):
            raise UsageError(
                "header is the number of the header's line, from 1, or for files that have none a list of different "
                f"names; not {self.header!r}."
            )
        if not isinstance(self.types, Mapping | None):
            raise UsageError(f"types is a dict such as {{'score': float}}, not {self.types!r}.")
        for column, kind in (self.types or {}).items():
            if not callable(kind):
                check_choice(f"types[{column!r}], unless it is a function,", kind, TYPES)
        separator = "," if self.separator is None else self.separator
        if not isinstance(separator, str) or len(separator) != 1 or separator in '"\r\n\0':
            raise UsageError(f"separator is one character, such as ';' or '\\t', not {separator!r}.")
        check_choice("decimal", self.decimal, (None, ".", ","))
        check_count("row_bytes", self.row_bytes)
        normal_encoding(self.encoding)
        check_index(self.index)

    def open(self, storage: Storage, urls: Urls, known: Known | None) -> Catalog:
        return with_index(_CsvCatalog(storage, urls, self), self.index, known)


def _are_names(names: Any) -> bool:
    return isinstance(names, list | tuple) and set(map(type, names)) == {str} and len(set(names)) == len(names)


def _named(kind: Any) -> str:
    return kind if isinstance(kind, str) else getattr(kind, "__name__", type(kind).__name__)


class _CsvCatalog(ScannedCatalog):
    """A cursor is the key that the next row would have."""

    lead = 4  # the longest newline

    def __init__(self, storage: Storage, urls: Urls, options: Csv) -> None:
        self._options, self._sheets = options, dict[int, Sheet]()
        types = {name: _named(kind) for name, kind in (options.types or {}).items()}
        columns = options.columns and list(options.columns)
        facts = {"columns": columns, "types": types, "decimal": options.decimal, "pad": options.pad}
        super().__init__(storage, list_files(storage, urls, Csv.suffixes, lambda file, _: file), self.framing() | facts)

    def framing(self) -> dict[str, Any]:
        options = self._options
        return {
            "format": "csv",
            "header": list(options.header) if isinstance(options.header, Sequence) else options.header,
            "encoding": normal_encoding(options.encoding),
            "multiline": options.multiline is not False,
            **{name: getattr(options, name) for name in ("separator", "quoted", "keep_blank", "row_bytes")},
        }

    def scan(self, part: int, cursor: int) -> Reading:
        file = self.files[part]
        offset = max(0, cursor - file.first_key)
        content = Content(self.storage, file, self.storage.limits, offset if file.plain else 0)
        return Reading(self._runs(part, iter(content), offset), content.close)

    def _runs(self, part: int, chunks: Iterator[bytes], offset: int) -> Iterator[Run]:
        if offset and self.files[part].plain:
            sheet = self._sheet(part)
        else:
            top = _top(chunks)
            sheet = self._sheet(part, top)
            offset = max(offset, sheet.start)
            chunks = skip(chain([top], chunks), offset)
        yield from sheet.runs(split_lines(chunks, offset, sheet.charset))
        if offset == sheet.start and sheet.names == [] and self.files[part].size:
            warnings.warn(f"{self.names[part]} holds no rows.", ShardlineWarning, stacklevel=2)

    def prepare(self, number: int) -> None:
        self._sheet(number)

    def parse_range(self, number: int, data: bytes, offset: int, start: int) -> Iterator[Run]:
        sheet = self._sheet(number)
        return sheet.runs(iter([whole_lines(data, offset, start, sheet.charset, self.files[number].size)]))

    def _sheet(self, part: int, top: bytes | None = None) -> Sheet:
        """A file's layout, which is told once, from its `top`."""
        if part not in self._sheets:
            file, limits = self.files[part], self.storage.limits
            if top is None:
                with closing(Content(self.storage, file, limits, 0, TOP_BYTES)) as content:
                    top = _top(iter(content))
            self._sheets[part] = Sheet(file, top, self._options, limits)
        return self._sheets[part]


def _top(chunks: Iterator[bytes]) -> bytes:
    """Enough of a file's first chunks for a `Sheet`."""
    top = b""
    while not Sheet.is_enough(top) and (chunk := next(chunks, b"")):
        top += chunk
    return top
