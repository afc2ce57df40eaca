"""Read a small table whole: CSV as a spreadsheet saves it, JSON Lines or Parquet."""

from __future__ import annotations

import csv
import io
import json
import re
import warnings
from collections.abc import Callable, Collection, Iterator
from itertools import islice
from typing import Any, NamedTuple

from shardline.sources import compression
from shardline.sources.codecs.charset import sniff_charset
from shardline.sources.errors import DataError, ShardlineWarning
from shardline.sources.extras import require

_SEPARATORS = ",;\t|"
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t]*(?:\r\n?|\n)', re.IGNORECASE)
_UTF8_SEQUENCE = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}")
_JSON_START = re.compile(r"""(?:\s*(?:#|//|```).*\n){0,20}\s*(?:\[\s*)?\{\s*["'}]""")
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_TOP = 50  # rows among which the header is sought

_Line = tuple[int, list[str]]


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
    if encoding == "utf-8" and not mark and not _UTF8_SEQUENCE.search(data):
        try:
            text = data.decode("cp1252")
        except UnicodeDecodeError:
            pass
        else:
            message = f"{name} is not UTF-8 (line {line}), and is read as Windows-1252. If it is not, save it as UTF-8."
            warnings.warn(message, ShardlineWarning, stacklevel=2)
            return text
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
    if data.startswith(_WORKBOOKS):
        raise DataError(f"{name} is a workbook or a zip file. Save the sheet as CSV, or unpack it.")
    if kind := compression.detect(data):
        raise DataError(f"{name} is compressed with {kind}. Decompress it.")
    text = decode_saved(data, name)
    if (at := text.find("\0")) >= 0:
        raise DataError(
            f"{name}, line {_last_line(text[:at])}: there is a NUL character, which no CSV or JSON Lines file holds. "
            "Remove it, or export the table again."
        )
    return _json(text, name) if is_json(text) else _delimited(text, name, expected, is_data)


def is_json(text: str) -> bool:
    """Whether a table that starts with `text` is made of JSON objects."""
    return bool(_JSON_START.match(text))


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


def _lines(text: str, separator: str, name: str, strict: bool) -> Iterator[_Line]:
    """The rows that are not empty, each with the number of its first line and without empty cells at its end."""
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text) + 1, 2**31 - 1)))
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"{name}, line {line}: a quote is not closed, or text follows it ({error}). Quote the whole cell, "
            'and write " inside it as "".'
        ) from None


def _header(top: list[_Line], expected: Collection[str]) -> tuple[tuple[bool, bool, float, int], int]:
    """How well the first rows make a table, and which of them is its header."""
    widths = [len(cells) for _, cells in top]
    width = sorted(widths)[len(widths) // 2]
    filled = [sum(map(bool, cells)) for _, cells in top]
    wide = [at for at in range(len(top)) if filled[at] >= min(2, width)] or [0]
    named = [at for at in wide if any(cell.lower() in expected for cell in top[at][1])]
    at = next((at for at in named or wide if widths[at] >= width), (named or wide)[0])
    fitting = sum(1 < other <= widths[at] or other == widths[at] for other in widths[at:]) / len(widths[at:])
    return (bool(named), widths[at] > 1 and fitting > 0.5, fitting, widths[at]), at


def _delimited(text: str, name: str, expected: Collection[str], is_data: Callable[[str], bool]) -> list[Row]:
    separators = _SEPARATORS
    if declared := _SEP_LINE.match(text):
        separators, text = declared[1], "\n" + text[declared.end() :]
    tops = {s: top for s in separators if (top := list(islice(_lines(text[: 1 << 20], s, name, False), _TOP)))}
    if not tops:
        return []
    separator = max(tops, key=lambda s: _header(tops[s], expected)[0])
    (named, *_), at = _header(tops[separator], expected)
    lines = _lines(text, separator, name, strict=True)
    *titles, (line, columns) = islice(lines, at + 1)
    if not named and any(is_data(cell) for _, cells in [*titles, (line, columns)] for cell in cells):
        raise DataError(f"{name} has no header above its rows. Add a line that names the columns, such as path,label.")
    if strays := [number for number, cells in titles if len(cells) > 1 and any(map(is_data, cells))]:
        raise DataError(f"{name}, line {strays[0]}: this row is above the header, on line {line}. Move or delete it.")
    lower = [column.lower() for column in columns if column]
    if twice := [column for column in lower if lower.count(column) > 1]:
        raise DataError(f"{name}, line {line}: two columns are named {twice[0]!r}. Rename one.")
    names = [column or f"column {number}" for number, column in enumerate(columns, 1)]
    rows, swallowing = [], []
    for line, cells in lines:
        if any(_holds_rows(cell, separator, is_data) for cell in cells):
            swallowing.append(line)
        if len(cells) > len(columns):
            raise DataError(
                f"{name}, line {line}: {len(cells)} cells under {len(columns)} column names. Quote a cell that "
                f"holds {separator!r}, or name every column."
            )
        if cells != columns:  # files that were joined repeat their header
            cells += [""] * (len(columns) - len(cells))
            values = {n: cell for n, column, cell in zip(names, columns, cells) if column or cell}
            rows.append(Row(f"line {line}", values, separator))
    if swallowing:
        warnings.warn(
            f"{name}, line {swallowing[0]}: a quoted cell runs over lines that look like rows, which are read as its "
            f"text (cells like it: {len(swallowing):,}). If the quote is part of the text, quote the whole cell and "
            'write " inside it as "".',
            ShardlineWarning,
            stacklevel=2,
        )
    return rows


def _holds_rows(cell: str, separator: str, is_data: Callable[[str], bool]) -> bool:
    """Whether a stray quote, closed by another one further down, seems to have made one cell of several rows."""
    lines = cell.splitlines() if separator in cell else []
    return len(lines) > 1 and any(is_data(part) for line in lines for part in line.split(separator))
