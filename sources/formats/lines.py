"""Text and JSON Lines, divided by byte range: a line belongs to the part in which it starts."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shardline.sources.arguments import check_count, check_index
from shardline.sources.catalog import Catalog, Known, Reading, Run
from shardline.sources.errors import DataError, UsageError
from shardline.sources.formats.base import Format
from shardline.sources.formats.content import Content, ScannedCatalog, peek, skip
from shardline.sources.formats.files import KEYS_PER_FILE, File, list_files, with_compressed
from shardline.sources.formats.line_values import BLANK, JsonValues, TextValues
from shardline.sources.formats.newlines import Charset, choose_charset, normal_encoding, split_lines, whole_lines
from shardline.sources.formats.newlines import Lines as Batch
from shardline.sources.formats.offsets import with_index
from shardline.sources.formats.places import PlacedKey
from shardline.sources.limits import Limits
from shardline.sources.storage import Storage, Urls

# Checkpoints rest on these three.
_PARTS, _SMALLEST_PART, _LARGEST_PART = 256, 1 << 16, 1 << 24
# The most that is read, from a disk and from a network, only to give a bad line its number.
_COUNT_LOCAL, _COUNT_REMOTE = 1 << 30, 1 << 26


@dataclass(frozen=True, kw_only=True)
class Lines(Format):
    """The lines of text files, as strings without their endings. LF, CRLF and a lone CR end a line.

    Readers divide a file by byte range, unless it is compressed. There is a `len()` once the files are indexed.

    Args:
        urls: As for `sl.shards`. A folder gives its .txt and .text files, compressed or not.
        encoding: For files without a byte order mark. None tells UTF-8 from UTF-16.
        keep_blank: Keep lines that are empty or only white space.
        check_format: Refuse a file that looks like something else, such as an HTML page or a Git LFS pointer.
        part_bytes: The unit that is dealt and shuffled. By default 1/256 of all the bytes, from 64 kB to 16 MB.
        index: Where `shardline index` has put the index: True for beside the files, or a folder. False uses none.
        options: `seed`, `rank`, `world_size`, `lanes`, `group`, `nodes`, `cache`, `storage_options`,
            `transport`, `on_error` and `limits`, as for `sl.shards`.

    >>> import pathlib
    >>> _ = pathlib.Path("poem.txt").write_bytes(b"one\\r\\n\\r\\ntwo")
    >>> list(sl.lines("poem.txt"))
    ['one', 'two']
    """

    encoding: str | None = None
    keep_blank: bool = False
    check_format: bool = True
    part_bytes: int | None = None
    index: bool | str | os.PathLike[str] = True

    suffixes = with_compressed(".txt", ".text")

    def __post_init__(self) -> None:
        check_count("part_bytes", 1 if self.part_bytes is None else self.part_bytes)
        check_index(self.index)

    def open(self, storage: Storage, urls: Urls, known: Known | None) -> Catalog:
        return with_index(open_lines(storage, urls, limits=storage.limits, **_reading(self)), self.index, known)


@dataclass(frozen=True, kw_only=True)
class JsonLines(Format):
    """The value of each line of JSON Lines files. A bad line is an error that names its file and place.

    The arguments are those of `sl.lines`. A folder gives its .jsonl, .ndjson and .json files, compressed or
    not. `check_format` also refuses pretty-printed JSON, and a file that is one array.

    >>> import pathlib
    >>> _ = pathlib.Path("rows.jsonl").write_text('{"n": 1}\\n{"n": 2}\\n')
    >>> list(sl.jsonl("rows.jsonl"))
    [{'n': 1}, {'n': 2}]
    """

    encoding: str | None = None
    check_format: bool = True
    part_bytes: int | None = None
    index: bool | str | os.PathLike[str] = True

    suffixes = with_compressed(".jsonl", ".ndjson", ".json")

    def __post_init__(self) -> None:
        check_count("part_bytes", 1 if self.part_bytes is None else self.part_bytes)
        check_index(self.index)

    def open(self, storage: Storage, urls: Urls, known: Known | None) -> Catalog:
        return with_index(open_jsonl(storage, urls, limits=storage.limits, **_reading(self)), self.index, known)


def _reading(options: Format) -> dict[str, Any]:
    return {name: value for name, value in vars(options).items() if name != "index"}


def open_lines(
    storage: Storage,
    urls: Urls,
    *,
    encoding: str | None = None,
    keep_blank: bool = False,
    part_bytes: int | None = None,
    check_format: bool = True,
    limits: Limits = Limits(),  # noqa: B008
) -> Catalog:
    """List text files, whose samples are their lines as strings, without endings.

    LF, CRLF and a lone CR end a line, and nothing else does. A line that is not in the encoding is a
    `DataError` among the values. It names the file, the byte offset and the line's number; far into a
    very large file, the number counts from an offset that the message gives.

    Args:
        storage: Where the bytes come from.
        urls: Of a folder, the files that end in .txt or .text, compressed or not.
        encoding: For files without a byte order mark. None tells UTF-8 from UTF-16.
        keep_blank: Keep lines that are empty or only white space.
        part_bytes: By default 1/256 of all the bytes, from 64 kB to 16 MB. A compressed file or a pipe is
            one part.
        check_format: Refuse a file that looks like something else, such as an HTML page or an LFS pointer.
        limits: `member_bytes` bounds a line.
    """
    options = _Options(TextValues(keep_blank), normal_encoding(encoding), part_bytes, check_format, limits)
    facts = {"format": "lines", "keep_blank": keep_blank}
    return _LinesCatalog(storage, urls, Lines.suffixes, options, facts)


def open_jsonl(
    storage: Storage,
    urls: Urls,
    *,
    encoding: str | None = None,
    part_bytes: int | None = None,
    check_format: bool = True,
    limits: Limits = Limits(),  # noqa: B008
) -> Catalog:
    """List JSON Lines files, whose samples are what `json.loads` gives for each line that is not blank.

    All is as in `open_lines`. A folder gives its .jsonl, .ndjson and .json files, compressed or not.
    `check_format` also refuses pretty-printed JSON, and a file that is one array of objects.
    """
    options = _Options(JsonValues(), normal_encoding(encoding), part_bytes, check_format, limits)
    return _LinesCatalog(storage, urls, JsonLines.suffixes, options, {"format": "jsonl"})


class _Options(NamedTuple):
    values: TextValues
    encoding: str | None
    part_bytes: int | None
    check_format: bool
    limits: Limits

    def inspect(self, file: File, head: bytes) -> tuple[File, Charset | None]:
        """The file's charset if it can be divided. One that will be refused is refused once, whole."""
        charset = choose_charset(head, self.encoding)
        refused = self.check_format and self.values.mistaken(head, charset)
        return file, charset if file.plain and not refused else None


class _Part(NamedTuple):
    file: File
    charset: Charset | None = None  # None: the whole file is read from its start, which tells the charset
    start: int = 0
    stop: int = KEYS_PER_FILE


class _LinesCatalog(ScannedCatalog):
    """A cursor is the key that the next line would have."""

    lead = 4  # the longest newline

    def __init__(
        self,
        storage: Storage,
        urls: Urls,
        suffixes: tuple[str, ...],
        options: _Options,
        facts: dict[str, Any],
    ) -> None:
        if options.part_bytes is not None and options.part_bytes < 1:
            raise UsageError(f"part_bytes must be 1 or more, not {options.part_bytes}.")
        listed = list_files(storage, urls, suffixes, options.inspect)
        total = sum(file.size or 0 for file, _ in listed)
        step = options.part_bytes or min(max(total // _PARTS, _SMALLEST_PART), _LARGEST_PART)
        super().__init__(storage, [file for file, _ in listed], facts | {"part_bytes": step})
        self._options, self._charsets = options, [charset for _, charset in listed]
        self._parts: list[_Part] = []
        for file, charset in listed:
            if charset is None or not file.size:
                self._parts.append(_Part(file))
            else:
                self._parts += [_Part(file, charset, at, at + step) for at in range(0, file.size, step)]
        self.names = [part.file.name for part in self._parts]
        self.sizes = [min(part.stop, part.file.size or 0) - part.start for part in self._parts]
        if all(part.charset for part in self._parts):
            self.sharing_remedy = ""  # A part is a small piece of the data.
        self._counted: dict[str, dict[int, int]] = {}  # by URL and offset, the lines before that offset

    def progress(self, part: int, cursor: int) -> float:
        file, _, start, _ = self._parts[part]
        if not file.plain:
            return Catalog.progress(self, part, cursor)
        return min(max(cursor - file.first_key - start, 0) / max(int(self.sizes[part]), 1), 1.0)

    def framing(self) -> dict[str, Any]:
        return super().framing() | {"keep_blank": self._options.values.keep_blank, "encoding": self._options.encoding}

    def parse_range(self, number: int, data: bytes, offset: int, start: int) -> Iterator[Run]:
        file, charset = self.files[number], self._charsets[number]
        if charset is None:
            raise UsageError(f"{file.name} was indexed with check_format=False. Pass that to the source too.")
        lines = whole_lines(data, offset, start, charset, file.size)
        for batch in self._bounded(iter([lines]), _Part(file)):
            yield self._run(file, batch, charset, self._placer(file, charset, start), 0)

    def scan_file(self, number: int) -> Reading:
        return self._scan(_Part(self.files[number]), 0)

    def scan(self, part: int, cursor: int) -> Reading:
        return self._scan(self._parts[part], cursor)

    def _scan(self, chosen: _Part, cursor: int) -> Reading:
        file, charset, start, stop = chosen
        start = max(start, cursor - file.first_key)
        if charset is None:
            content, offset = Content(self.storage, file, self._options.limits), 0
        else:
            # Only the character before `start` can tell whether a line starts there.
            offset = max(charset.mark, (start - 1) // charset.unit * charset.unit)
            content = Content(self.storage, file, self._options.limits, offset, stop)
        return Reading(self._runs(chosen._replace(start=start), iter(content), offset), content.close)

    def _runs(self, part: _Part, chunks: Iterator[bytes], offset: int) -> Iterator[Run]:
        file, charset, start, stop = part
        if charset is None:
            head, chunks = peek(chunks)
            charset = choose_charset(head, self._options.encoding)
            self._refuse(file, self._options.values.mistaken(head, charset))
            chunks, offset = skip(chunks, charset.mark), charset.mark
        batches = self._bounded(split_lines(chunks, offset, charset), part)
        if start <= charset.mark < stop and self._options.check_format:
            problem, batches = self._options.values.vet(batches, charset.encoding)
            self._refuse(file, problem)
        place = self._placer(file, charset, offset)
        passed = 0
        for batch in batches:
            first, last = np.searchsorted(batch.edges[:-1], [start, stop]).tolist()
            if first < last:
                run = self._run(file, batch.only(first, last), charset, place, passed + first)
                if run.values:
                    yield run
            passed += len(batch.edges) - 1
            # The unfinished line is the next part's, or is an earlier one's and covers all of this part.
            if batch.stop >= stop or (batch.stop < start and batch.stop + batch.unfinished > stop + charset.unit):
                return

    def _bounded(self, batches: Iterator[Batch], part: _Part) -> Iterator[Batch]:
        limits = self._options.limits
        for batch in batches:
            if len(batch.data) + batch.unfinished > limits.member_bytes:
                sizes = np.append(np.diff(batch.edges), batch.unfinished)
                ours = (part.start <= batch.edges) & (batch.edges < part.stop)
                for number in np.flatnonzero(ours & (sizes > limits.member_bytes)).tolist():
                    yield batch.only(0, number)
                    what = f"{part.file.name}, line at byte {batch.edges[number]}"
                    limits.check("member_bytes", int(sizes[number]), what)
            yield batch

    def _run(self, file: File, lines: Batch, charset: Charset, place: _Place, passed: int) -> Run:
        """`passed` lines of the reading come before these."""
        edges = (lines.edges + file.first_key).tolist()
        nbytes = len(lines.data) + 64 * len(edges)
        values = self._options.values.parse_all(lines, charset.encoding)
        if values is not None:
            return Run(values, edges[:-1], nbytes, edges[1:])
        values, kept, keys, damaged = [], [], [], False
        for number, line in enumerate(lines.each()):
            try:
                value = self._options.values.parse(line, charset.encoding)
            except DataError as error:
                value, damaged = DataError(f"{place(passed + number, edges[number])}: {error}"), True
            if value is not BLANK:
                values.append(value)
                kept.append(number)
                key = edges[number]
                if self._options.values.has_lone_surrogate(line, charset.encoding):
                    key = PlacedKey(key, functools.partial(place, passed + number, key))
                keys.append(key)
        return Run(values, keys, nbytes, [edges[n + 1] for n in kept], damaged)

    def _refuse(self, file: File, problem: str | None) -> None:
        if problem and self._options.check_format:
            raise DataError(f"{file.name} is {problem} To read it as it is, pass check_format=False.")

    def _placer(self, file: File, charset: Charset, offset: int) -> _Place:
        """Name a line of the reading that starts at `offset`, from its number there and its key."""
        before = functools.cache(lambda: self._lines_before(file, charset, offset))

        def place(number: int, key: int) -> str:
            count = before()
            line = f"{number + 1} from byte {offset}" if count is None else count + number + 1
            return f"{file.name}, line {line} (byte {key - file.first_key})"

        return place

    def _lines_before(self, file: File, charset: Charset, offset: int) -> int | None:
        """How many lines come before the one that holds `offset`; None if that is too much to read."""
        known = self._counted.setdefault(file.url, {charset.mark: 0})
        start = max(at for at in list(known) if at <= offset)
        count = known[start]
        if offset - start > (_COUNT_LOCAL if self.storage.is_local(file.url) else _COUNT_REMOTE):
            return None
        if start < offset:
            with closing(Content(self.storage, file, self._options.limits, start, offset)) as content:
                for batch in split_lines(iter(content), start, charset):
                    count += int(np.searchsorted(batch.edges[1:], offset, side="right"))
                    if batch.stop >= offset:
                        break
            known[offset] = count
        return count


_Place = Callable[[int, int], str]
