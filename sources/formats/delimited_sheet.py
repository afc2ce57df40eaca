"""One CSV file as a stream: its layout, told from its first bytes, and its rows as samples."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np

from shardline.sources.catalog import Run
from shardline.sources.codecs.charset import SNIFF_BYTES
from shardline.sources.compression import unsupported
from shardline.sources.errors import DataError, ShardlineWarning, UsageError, cause_of, is_fatal
from shardline.sources.formats import _delimited
from shardline.sources.formats import delimited_rows as rows_of
from shardline.sources.formats.delimited_cells import TYPES, converted, is_number
from shardline.sources.formats.delimited_rows import Cells, Dialect, trimmed
from shardline.sources.formats.files import File, impostor
from shardline.sources.formats.newlines import Lines, choose_charset, normal_encoding, split_lines
from shardline.sources.formats.table_file import check_columns
from shardline.sources.limits import Limits

# The layout is told from the first `TOP_BYTES`, or if they have few lines, from more. Keys rest on these.
TOP_BYTES, _TOP_LINES, _MOST_TOP_BYTES = 1 << 16, 20, 1 << 22


def _top_size(data: bytes) -> int:
    size = TOP_BYTES
    while size < _MOST_TOP_BYTES and max(data.count(b"\n", 0, size), data.count(b"\r", 0, size)) < _TOP_LINES:
        if len(data) <= size:
            break
        size *= 4
    return size


@dataclass(frozen=True, kw_only=True)
class SheetOptions:
    """How a file is read. See `sl.csv`."""

    columns: Sequence[str] | None = None
    types: Mapping[str, Callable[[str], Any] | str] | None = None
    separator: str | None = None
    header: int | Sequence[str] | None = None
    encoding: str | None = None
    decimal: str | None = None
    quoted: bool = True
    multiline: bool | None = None
    pad: bool = False
    keep_blank: bool = False
    row_bytes: int = 16 << 20


class Sheet:
    """Reads the rows of one file, whose first bytes are `top`.

    Attributes:
        start: The offset after the header.
        names: Those of all its columns.
    """

    @staticmethod
    def is_enough(top: bytes) -> bool:
        """Whether more of the file would make no difference to the layout."""
        return len(top) > _top_size(top)

    def __init__(self, file: File, top: bytes, options: SheetOptions, limits: Limits) -> None:
        self._file, self._options, self._limits, self._has_warned = file, options, limits, False
        lines = self._first_lines(top)
        texts, faults = self._decoded(lines)
        if rows_of.is_json("".join(texts[:30])) and options.separator is None and options.header is None:
            raise DataError(f"{file.name} is JSON, not CSV. Read it with sl.jsonl.")
        self._line = self._read_heading(texts, faults, is_all=len(top) == lines.stop)
        self.start = int(lines.edges[self._line])
        if self.names:
            check_columns(file.name, [*(options.columns or ()), *(options.types or ())], self.names)
        self._places = {name: self.names.index(name) for name in options.columns or self.names if self.names}
        types = (options.types or {}).items()
        self._types = {name: TYPES[kind] if isinstance(kind, str) else kind for name, kind in types}
        self._most = 0 if options.multiline is False else options.row_bytes  # for a row of several lines

    def _first_lines(self, top: bytes) -> Lines:
        """The whole lines from which the layout is told. It sets `charset`."""
        name, head, size = self._file.name, top[:SNIFF_BYTES], _top_size(top)
        if problem := rows_of.WORKBOOK if head.startswith(rows_of.WORKBOOKS) else impostor(head) or unsupported(head):
            raise DataError(f"{name} is {problem.rstrip('.')}.")
        self.charset = encoding, mark = choose_charset(head, normal_encoding(self._options.encoding))
        batches = list(split_lines(iter([top[mark:size]]), mark, self.charset))
        lines = _joined(batches[:1] if len(top) > size else batches or [Lines(b"", np.array([mark]))])
        if not lines.data and len(top) > size:
            raise DataError(f"{name} has no line break in its first {size:,} bytes, so it is no CSV file.")
        if (encoding, mark, self._options.encoding) == ("utf-8", 0, None):
            try:
                lines.data.decode()
            except UnicodeDecodeError as error:
                if rows_of.is_windows_text(lines.data, name, int(np.searchsorted(lines.edges, error.start, "right"))):
                    self.charset = self.charset._replace(encoding="cp1252")
        return lines

    def _fits(self, texts: list[str], separator: str, line: int) -> bool:
        """Whether a row is well quoted under this separator, and has a cell for each name that was given."""
        row, given = (
            next(rows_of.split_rows(texts, Dialect(separator, True, self._options.quoted), line)),
            self._options.header,
        )
        is_quoted_well = not row.fault and not (self._options.quoted and any(cell.count('"') % 2 for cell in row.cells))
        return is_quoted_well and (not isinstance(given, Sequence) or len(row.cells) == len(given))

    def _read_heading(self, texts: list[str], faults: dict[int, str], is_all: bool) -> int:
        """Set the dialect and the names, and give the number of lines above the rows."""
        name, options, given = self._file.name, self._options, self._options.header
        line = None if given is None else 0 if isinstance(given, Sequence) else given - 1
        heading = rows_of.find_heading(texts, (), options.separator, header_line=line, quoted=options.quoted)
        if heading and heading.rivals:
            found = [heading.dialect.separator, *heading.rivals]
            fitting = [each for each in found if self._fits(texts, each, heading.header.first)] or found[:1]
            if len(fitting) > 1 and "\t" not in fitting:  # Tabs are seldom text, and commas often are.
                raise UsageError(f"{name} could be separated by {fitting[0]!r} or by {fitting[1]!r}. Pass separator=.")
            separator = "\t" if "\t" in fitting else fitting[0]
            heading = rows_of.find_heading(texts, (), separator, header_line=line, quoted=options.quoted)
        above = trimmed(heading.titles[-1].cells) if heading and heading.titles else []
        if heading and len(above) == len(trimmed(heading.header.cells)) == 2:
            raise UsageError(
                f"{name}, line {heading.titles[-1].first + 1} is a title, or a header whose first column has no name. "
                "Pass the header's line as header=."
            )
        self._dialect = heading.dialect if heading else Dialect(options.separator or ",", False, options.quoted)
        self._header: list[str] | None = None
        if isinstance(given, Sequence):
            self.names, self._dialect = list(given), self._dialect._replace(padded=False)
            self._header = self.names if len(self.names) > 1 else None
            return int(bool(texts) and rows_of.declares_separator(texts[0]))
        if heading is None:
            if line or not is_all:
                raise DataError(f"{name} has no header on its first {len(texts):,} lines. Pass the right header=.")
            self.names = []
            return len(texts)
        header, where = heading.header, f"{name}, line {heading.header.first + 1}"
        strict = next(rows_of.split_rows(texts, self._dialect._replace(padded=True), header.first))
        if fault := strict.fault or next((faults[n] for n in range(header.first, header.beyond) if n in faults), ""):
            raise DataError(f"{where}: {fault}")
        if given is None:
            remedy = "Pass the columns' names as header=[...], or the number of the line that has them, as in header=1."
            rows_of.check_heading(heading, name, is_number, remedy)
        if heading.titles:
            warnings.warn(
                f"{where} is taken for the header, and what is above it for a title. If that is right, pass "
                f"header={header.first + 1}. If not, pass the header's line as header=, and the separator=.",
                ShardlineWarning,
                stacklevel=2,
            )
        self.names = rows_of.column_names(trimmed(header.cells), where)
        if len(self.names) > 1:  # Files that were joined repeat their header. In one column it may as well be data.
            self._header = trimmed(next(rows_of.split_rows(texts, self._dialect, header.first, strict=False)).cells)
        return header.beyond

    def _decoded(self, lines: Lines) -> tuple[list[str], dict[int, str]]:
        """The lines with their endings, and by number the faults of those that are no text."""
        encoding = self.charset.encoding
        try:
            text = lines.data.decode(encoding)
            texts = text.splitlines(True)
            if len(texts) == len(lines.edges) - 1 and not any(odd in text for odd in "\0\ufeff\x1a"):
                return texts, {}
        except UnicodeError:
            pass
        texts, faults = [], {}
        for number, line in enumerate(lines.each()):
            try:
                text = line.decode(encoding)
            except UnicodeError:
                text = line.decode(encoding, "replace")
                faults[number] = (
                    f"the text is not {encoding.upper()}. Save the file as UTF-8, or name its encoding, such as "
                    "encoding='cp1252'."
                )
            if "\0" in text:
                faults[number] = rows_of.HAS_NUL
            # Files that were joined keep their byte order marks, and DOS ends a file with Ctrl-Z.
            texts.append(text.replace("\0", "\ufffd").lstrip("\ufeff").rstrip("\x1a"))
        return texts, faults

    def runs(self, batches: Iterator[Lines]) -> Iterator[Run]:
        """The samples of successive lines, the first of which begins a row."""
        held: list[Lines] = []
        size = tried = 0
        line: int | None = None  # the number of the first held line from 0, if the reading began at the first row
        for batch in chain(batches, [None]):
            if batch is not None:
                self._limits.check("member_bytes", batch.unfinished, f"{self._file.name}, line at byte {batch.stop}")
                held.append(batch)
                size += len(batch.data)
            # Trying an open row again only when it has doubled keeps the cost linear.
            if size and (batch is None or size >= 2 * tried):
                lines = _joined(held)
                line = self._line if lines.edges[0] == self.start else line
                run, used = (batch is not None and self._regular_run(lines)) or self._run(
                    lines, line, ended=batch is None
                )
                if run.values:
                    yield run
                held, line = [lines.only(used, len(lines.edges) - 1)], None if line is None else line + used
                size = tried = len(held[0].data)

    def _regular_run(self, lines: Lines) -> tuple[Run, int] | None:
        """What `_run` gives, several times sooner, if there is a whole row and none that needs judgment."""
        (separator, padded, quoted), data, key = self._dialect, lines.data, int(lines.edges[0]) + self._file.first_key
        if padded or not separator.isascii() or len(data) > self._limits.member_bytes:
            return None
        if self.charset.encoding != "utf-8" or b"\0" in data or b"\x1a" in data:
            return None
        first, wary = (
            self._header[0] if self._header else None,
            self._options.multiline is None and not self._has_warned,
        )
        try:
            if not data.isascii() and "\ufeff" in data.decode():
                return None
            layout = separator.encode(), quoted, len(self.names), self._places
            values, edges = _delimited.rows(data, key, *layout, first, self._most, wary) or ([], [])
            run = Run(self._typed(values), edges[:-1], self._memory(lines), edges[1:])
        except (UnicodeError, DataError):
            return None
        return (run, int(np.searchsorted(lines.edges, edges[-1] - self._file.first_key))) if values else None

    def _memory(self, lines: Lines) -> int:
        return len(lines.data) + len(lines.edges) * (200 + 64 * len(self._places))

    def _run(self, lines: Lines, line: int | None, ended: bool) -> tuple[Run, int]:
        """The samples of the whole rows, and how many lines those have."""
        texts, faults = self._decoded(lines)
        edges = (lines.edges + self._file.first_key).tolist()

        def place(row: Cells) -> str:
            byte = edges[row.first] - self._file.first_key
            return f"{self._file.name}, " + (
                f"the row at byte {byte}" if line is None else f"line {line + row.first + 1} (byte {byte})"
            )

        rows, used = [], 0
        for row in self._split(texts, edges, ended):
            used, size = row.beyond, edges[row.beyond] - edges[row.first]
            if size > self._limits.member_bytes:
                self._limits.check("member_bytes", size, place(row))
            if faults and (bad := [faults[n] for n in range(row.first, row.beyond) if n in faults]):
                row = row._replace(fault=bad[0])
            if row.beyond - row.first > 1 and self._options.multiline is None and not self._has_warned:
                self._warn_if_rows(texts[row.first : row.beyond], place(row))
            if fitted := row if row.fault else self._fitted(row):
                rows.append(fitted)
        try:
            made = iter(self._samples([row.cells for row in rows if not row.fault]))
            values = [self._sample(row, place(row)) if row.fault else next(made) for row in rows]
        except DataError:
            values = [self._sample(row, place(row)) for row in rows]
        nbytes = self._memory(lines)
        damaged = DataError in map(type, values)
        return Run(
            values, [edges[row.first] for row in rows], nbytes, [edges[row.beyond] for row in rows], damaged
        ), used

    def _split(self, texts: list[str], edges: list[int], ended: bool) -> Iterator[Cells]:
        """`split_rows`, in which a quote that stays open too long is a fault too."""
        most, start = self._most, 0
        fault = f"a quote is not closed within {f'row_bytes={most:,}' if most else 'its line'}. "
        while start < len(texts):
            beyond = len(texts)
            for row in rows_of.split_rows(texts, self._dialect, start, ended=ended):
                if row.beyond - start > 1 and edges[row.beyond] - edges[start] > most:
                    break
                yield row
                start = row.beyond
            else:
                if start == beyond or edges[beyond] - edges[start] <= most:
                    return
            yield Cells(start, start + 1, [], fault + f"If it is part of the text, {rows_of.QUOTING}.")
            start += 1

    def _warn_if_rows(self, texts: list[str], place: str) -> None:
        """A stray quote that another one closes makes one sound row of several."""
        if all(text.count(self._dialect.separator) >= len(self.names) - 1 for text in texts if text.strip()):
            self._has_warned = True
            warnings.warn(
                f"{place}: a quoted cell runs over {len(texts):,} lines that look like rows, which are read as its "
                "text. If that is right, pass multiline=True. If the quote is a stray one, pass multiline=False, "
                "or if no cell is quoted, quoted=False.",
                ShardlineWarning,
                stacklevel=2,
            )

    def _fitted(self, row: Cells) -> Cells | None:
        """The row with a cell for each column, or with its fault. None if it is no sample."""
        cells, width = row.cells, len(self.names)
        if len(cells) == width and cells[-1].strip() and cells != self._header:
            return row
        filled = trimmed(cells)
        if filled == self._header:
            message = f"{self._file.name} has its header again among its rows, as joined files do. It is passed over."
            warnings.warn(message, ShardlineWarning, stacklevel=2)
        if not (filled or (cells and self._options.keep_blank)) or filled == self._header:
            return None
        if len(filled) > width:
            fault = rows_of.too_many(len(filled), width, self._dialect.separator)
            return row._replace(fault=fault)
        if len(cells) < width and not self._options.pad:
            return row._replace(
                fault=f"{len(cells)} cells under {width} column names: {self._dialect.separator.join(cells)[:60]!r}. "
                "The file may be cut short. If rows leave out their last cells, pass pad=True."
            )
        return row._replace(cells=cells[:width] + [""] * (width - len(cells)))

    def _samples(self, rows: list[list[str]]) -> list[Any]:
        return self._typed([{name: cells[at] for name, at in self._places.items()} for cells in rows])

    def _typed(self, samples: list[Any]) -> list[Any]:
        for name in filter(self._places.__contains__, self._types):
            cells, kind = list(map(itemgetter(name), samples)), self._types[name]
            try:
                values = converted(cells, kind, self._dialect.separator, self._options.decimal)
            except Exception as error:
                if is_fatal(error):
                    raise
                raise DataError(
                    f"{cells[0][:60]!r} in the column {name!r} cannot be read as {getattr(kind, '__name__', kind)} "
                    f"({cause_of(error):.200}). Correct the cell, or types=."
                ) from None
            for sample, value in zip(samples, values):
                sample[name] = value
        return samples

    def _sample(self, row: Cells, place: str) -> Any:
        if row.fault:
            advice = " If quotes are plain text in this file, pass quoted=False." * row.fault.startswith("a quote")
            return DataError(f"{place}: {row.fault}{advice}")
        try:
            return self._samples([row.cells])[0]
        except DataError as error:
            return DataError(f"{place}: {error}")


def _joined(batches: list[Lines]) -> Lines:
    edges = np.concatenate([*(batch.edges[:-1] for batch in batches), batches[-1].edges[-1:]])
    return Lines(b"".join(batch.data for batch in batches), edges)
