"""The one reader of CSV and TSV: how a file is laid out, and how its lines make rows."""

from __future__ import annotations

import csv
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from shardline.sources.errors import DataError, ShardlineWarning

WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
WORKBOOK = "a workbook or a zip file. Save the sheet as CSV, or unpack it."
HAS_NUL = "there is a NUL character, which no CSV or JSON Lines file holds. Remove it, or export the table again."
QUOTING = 'quote the whole cell and write " inside it as ""'

_REQUOTE = 'Quote the whole cell, and write " inside it as "".'
_SEPARATORS = ",;\t|"
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t]*(?:\r\n?|\n)', re.IGNORECASE)
_UTF8_SEQUENCE = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}")
_JSON_START = re.compile(r"""(?:\s*(?:#|//|```).*\n){0,20}\s*(?:\[\s*)?\{\s*["'}]""")
_TOP = 50  # rows among which the header is sought


class Dialect(NamedTuple):
    """How cells are written. If `padded`, the spaces around a cell are no part of it."""

    separator: str
    padded: bool = False
    quoted: bool = True


class Cells(NamedTuple):
    """A row on the lines from `first` up to `beyond`, counted from 0. With a `fault` it has one line and no cells."""

    first: int
    beyond: int
    cells: list[str]
    fault: str = ""


class Heading(NamedTuple):
    """What a table's first lines tell.

    Attributes:
        header: The row that names the columns.
        titles: The rows above it that are not empty.
        named: Whether it has one of the names that were expected.
    """

    dialect: Dialect
    header: Cells
    titles: list[Cells]
    named: bool
    rivals: Sequence[str] = ()  # other separators that would make a table of the rows as well


def is_json(text: str) -> bool:
    """Whether a table that starts with `text` is made of JSON objects."""
    return bool(_JSON_START.match(text))


def is_windows_text(data: bytes, name: str, line: int) -> bool:
    """Whether text that is not UTF-8 on `line` is to be read as Windows-1252. If so, it warns."""
    if _UTF8_SEQUENCE.search(data) or re.search(rb"[\x81\x8d\x8f\x90\x9d]", data):
        return False
    message = f"{name} is not UTF-8 (line {line}), and is read as Windows-1252. If it is not, save it as UTF-8."
    warnings.warn(message, ShardlineWarning, stacklevel=2)
    return True


def _reader(lines: Iterator[str], dialect: Dialect, strict: bool) -> Iterator[list[str]]:
    csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))
    separator, padded, quoted = dialect
    quoting = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=padded, quoting=quoting, strict=strict)  # type: ignore[arg-type]
    return ([cell.strip() for cell in row] for row in rows) if padded else rows


def split_rows(
    lines: Sequence[str], dialect: Dialect, start: int = 0, *, ended: bool = True, strict: bool = True
) -> Iterator[Cells]:
    """The rows of `lines`, which have their endings, from the line `start` on.

    A row with a stray quote costs its first line only: reading goes on with the next.

    Args:
        ended: False if more lines may follow. A last row whose quote is still open is then left out.
    """
    taken = start

    def counted() -> Iterator[str]:
        nonlocal taken
        while (taken := taken + 1) <= len(lines):
            yield lines[taken - 1]

    while start < len(lines):
        taken = start
        try:
            for cells in _reader(counted(), dialect, strict):
                yield Cells(start, min(taken, len(lines)), cells)
                start = taken
        except csv.Error as error:
            if taken > len(lines) and not ended:
                return
            fault = f"a quote is not closed, or text follows it ({error}). {_REQUOTE}"
            yield Cells(start, start + 1, [], fault)
            start += 1


def trimmed(cells: list[str]) -> list[str]:
    """Without the empty cells at the end."""
    return cells[: next((len(cells) - back for back, cell in enumerate(reversed(cells)) if cell.strip()), 0)]


def declares_separator(line: str) -> bool:
    """Whether this is Excel's "sep=" line."""
    return bool(_SEP_LINE.match(line))


def find_heading(
    lines: list[str],
    expected: Collection[str],
    separator: str | None = None,
    *,
    header_line: int | None = None,
    quoted: bool = True,
) -> Heading | None:
    """Tell the separator and the header from a table's first lines. None if they hold no row.

    Args:
        expected: Column names in lower case, by which a header is told from a title above it.
        header_line: The header is the first row that is not empty from this line on, counted from 0.
    """
    start = 0
    if declared := lines and _SEP_LINE.match(lines[0]):
        separator, start = separator or declared[1], 1
    start, choices = max(start, header_line or 0), []
    for each in separator or _SEPARATORS:
        rows = split_rows(lines, Dialect(each, True, quoted), start, strict=False)
        if top := list(islice((row for row in rows if any(row.cells)), _TOP)):
            score, at = _header([row.cells for row in top], expected, header_line is not None)
            choices.append((score, each, top[: at + 1]))
    if not choices:
        return None
    (named, *_), separator, (*titles, header) = best = max(choices, key=lambda choice: choice[0])
    rivals = [each for score, each, _ in choices if each != separator and score[:-1] == best[0][:-1] and score[-1] > 1]
    # A header such as "name, age" shows that the spaces after separators are no data.
    written = trimmed(next(split_rows(lines, Dialect(separator, False, quoted), header.first, strict=False)).cells)
    padded = len(written) > 1 and all(cell.startswith(" ") for cell in written[1:])
    return Heading(Dialect(separator, padded, quoted), header, titles, bool(named), rivals)


def _header(top: list[list[str]], expected: Collection[str], is_first: bool) -> tuple[tuple[float, ...], int]:
    """How well the first rows make a table, and which of them is its header."""
    widths = [len(trimmed(cells)) for cells in top]
    width = sorted(widths)[len(widths) // 2]
    filled = [sum(map(bool, cells)) for cells in top]
    # pandas gives no name to its first column, which numbers the rows.
    filled[0] += widths[0] == width == 2 and all(cells[0].strip().isdigit() for cells in top[1:])
    wide = [0] if is_first else [at for at in range(len(top)) if filled[at] >= min(2, width)] or [0]
    named = [at for at in wide if any(cell.lower() in expected for cell in top[at])]
    at = next((at for at in named or wide if widths[at] >= width), (named or wide)[0])
    fits = [
        other == widths[at] or (other < widths[at] and (other > 1 or len(cells) >= widths[at]))
        for other, cells in zip(widths[at:], top[at:])
    ]
    fitting, is_wide = sum(fits) / len(fits), widths[at] > 1
    return (bool(named), is_wide and fitting > 0.5, is_wide and fitting > 0.8, -at, is_wide, fitting, widths[at]), at


def check_heading(heading: Heading, name: str, is_data: Callable[[str], bool], remedy: str) -> None:
    """Raise if rows of data would pass for the header or for titles. `is_data` knows a cell that is surely no name."""
    _, header, titles, named, _ = heading
    if not named and any(map(is_data, chain(header.cells, *(title.cells for title in titles)))):
        raise DataError(f"{name} has no header above its rows. {remedy}")
    if strays := [row.first for row in titles if len(trimmed(row.cells)) > 1 and any(map(is_data, row.cells))]:
        raise DataError(
            f"{name}, line {strays[0] + 1}: this row is above the header, on line {header.first + 1}. "
            "Move or delete it."
        )


def column_names(columns: list[str], where: str, fold: Callable[[str], str] = str) -> list[str]:
    """A header's cells as names, such as "column 1" for an empty one. Two that are equal after `fold` are refused."""
    names, seen = [column or f"column {number}" for number, column in enumerate(columns, 1)], set()
    for name in map(fold, names):
        if name in seen:
            raise DataError(f"{where}: two columns are named {name!r}. Rename one.")
        seen.add(name)
    return names


def too_many(cells: int, columns: int, separator: str) -> str:
    """The fault of a row with more cells than there are columns."""
    return f"{cells} cells under {columns} column names. Quote a cell that holds {separator!r}, or name every column."
