"""Read a small table whole: CSV as a spreadsheet saves it, JSON Lines or Parquet."""

from __future__ import annotations

import io
import json
import re
import warnings
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from shardline.sources import compression
from shardline.sources.codecs.charset import sniff_charset
from shardline.sources.errors import DataError, ShardlineWarning
from shardline.sources.extras import require
from shardline.sources.formats import delimited_rows as rows_of
from shardline.sources.formats.delimited_rows import is_json as is_json


class Row(NamedTuple):
    """A row's values by column, and where it is, such as "line 7". In CSV, `separator` parts its cells."""

    where: str
    values: dict[str, Any]
    separator: str = ""


def decode_saved(data: bytes, name: str) -> str:
    """Text in UTF-8, UTF-16 or UTF-32, or else, with a warning, in Windows-1252."""
    encoding, mark = sniff_charset(data)
    try:
        return data[mark:].decode(encoding).lstrip("\ufeff").rstrip("\x1a")
    except UnicodeDecodeError as error:
        line = _last_line(data[mark : mark + error.start].decode(encoding, "replace"))
    if encoding == "utf-8" and not mark and rows_of.is_windows_text(data, name, line):
        return data.decode("cp1252")
    raise DataError(f"{name}, line {line}: the text is not {encoding.upper()}, or mixes encodings. Save it as UTF-8.")


def _last_line(text: str) -> int:
    """The number of the line in which `text` ends."""
    return text.count("\n") + text.count("\r") - text.count("\r\n") + 1


def read_rows(data: bytes, name: str, expected: Collection[str], is_data: Callable[[str], bool]) -> list[Row]:
    """The rows of a table, whose format is told from its content.

    Args:
        data: The file.
        name: For messages.
        expected: Column names in lower case, by which a header is told from a title above it.
        is_data: Whether a cell is surely no column's name, by which a missing header is noticed.
    """
    if data.startswith(b"PAR1"):
        return _parquet(data, name)
    if data.startswith(rows_of.WORKBOOKS):
        raise DataError(f"{name} is {rows_of.WORKBOOK}")
    if kind := compression.detect(data):
        raise DataError(f"{name} is compressed with {kind}. Decompress it.")
    text = decode_saved(data, name)
    if (at := text.find("\0")) >= 0:
        raise DataError(f"{name}, line {_last_line(text[:at])}: {rows_of.HAS_NUL}")
    return _json(text, name) if is_json(text) else _delimited(text, name, expected, is_data)


def _parquet(data: bytes, name: str) -> list[Row]:
    arrow, parquet = require("pyarrow", "parquet"), require("pyarrow.parquet", "parquet")
    try:
        rows = parquet.ParquetFile(arrow.BufferReader(data)).read(use_threads=False).to_pylist()
    except (arrow.ArrowException, OSError) as error:
        raise DataError(f"{name} is damaged or cut short: {error}") from None
    return [Row(f"row {number}", row) for number, row in enumerate(rows, 1)]


def _json(text: str, name: str) -> list[Row]:
    """Objects one after another, however they are spread over lines, or in one array."""
    decoder, space = json.JSONDecoder(), re.compile(r"[\s\ufeff]*")
    rows: list[Row] = []
    at, line, counted = 0, 1, 0
    while (gap := space.match(text, at)) and (at := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, at), at
        try:
            value, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            raise DataError(f"{name}, line {error.lineno}: not JSON: {error.msg}, at column {error.colno}.") from None
        except (RecursionError, ValueError):
            raise DataError(f"{name}, line {line}: the JSON is nested too deeply, or a number is too long.") from None
        several = isinstance(value, list)
        for number, item in enumerate(value if several else [value], 1):
            where = f"item {number}" if several else f"line {line}"
            if not isinstance(item, dict):
                raise DataError(f"{name}, {where}: a row must be a JSON object, not {type(item).__name__}.")
            rows.append(Row(where, item))
    return rows


def _delimited(text: str, name: str, expected: Collection[str], is_data: Callable[[str], bool]) -> list[Row]:
    heading = rows_of.find_heading(io.StringIO(text[: 1 << 20], newline="").readlines(), expected)
    if heading is None:
        return []
    dialect = heading.dialect._replace(padded=True)  # Paths and ids have no spaces around them.
    separator, header = dialect.separator, heading.header
    lines = [line.lstrip("\ufeff") for line in io.StringIO(text, newline="")]  # Joined files keep their marks.
    found = list(rows_of.split_rows(lines, dialect, header.first))
    if bad := next((row for row in found if row.fault), None):
        raise DataError(f"{name}, line {bad.first + 1}: {bad.fault}")
    rows_of.check_heading(heading, name, is_data, "Add a line that names the columns, such as path,label.")
    columns = rows_of.trimmed(found[0].cells)
    names = rows_of.column_names(columns, f"{name}, line {header.first + 1}", str.lower)
    rows, swallowing = [], []
    for row in found[1:]:
        line, cells = row.first + 1, rows_of.trimmed(row.cells)
        if row.beyond > line and any(_holds_rows(cell, separator, is_data) for cell in cells):
            swallowing.append(line)
        if len(cells) > len(columns):
            raise DataError(f"{name}, line {line}: {rows_of.too_many(len(cells), len(columns), separator)}")
        if cells and cells != columns:  # files that were joined repeat their header
            cells += [""] * (len(columns) - len(cells))
            values = {n: cell for n, column, cell in zip(names, columns, cells) if column or cell}
            rows.append(Row(f"line {line}", values, separator))
    if swallowing:
        warnings.warn(
            f"{name}, line {swallowing[0]}: a quoted cell runs over lines that look like rows, which are read as its "
            f"text (cells like it: {len(swallowing):,}). If the quote is part of the text, {rows_of.QUOTING}.",
            ShardlineWarning,
            stacklevel=2,
        )
    return rows


def _holds_rows(cell: str, separator: str, is_data: Callable[[str], bool]) -> bool:
    """Whether a stray quote, closed by another one further down, seems to have made one cell of several rows."""
    lines = cell.splitlines() if separator in cell else []
    return len(lines) > 1 and any(is_data(part) for line in lines for part in line.split(separator))
