"""Read rows of an uncompressed, indexed shard by byte range."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import islice
from typing import NamedTuple

import numpy as np

from shardline.sources.catalog import LOCAL_GAP, REMOTE_GAP, Reading, Run, consecutive
from shardline.sources.errors import DataError, LimitError, ReadError
from shardline.sources.hashing import Numbers
from shardline.sources.shards import referring, trimming
from shardline.sources.shards.pages import Table, page_numbers
from shardline.sources.shards.shard import IndexedShard, choose
from shardline.sources.shards.sidecar import CHECKSUMS, KEYS, MEMBERS, OFFSETS
from shardline.sources.storage import ByteStream, redact
from shardline.sources.tar.archive import is_header

_FAR_ROWS = 512  # rows further apart than this do not share a request for pages
_OPEN_SPANS = 32
_WITNESSES = 8
_END_MARKER = 1024


class _Span(NamedTuple):
    """The rows [start, stop), which one scan reads."""

    table: Table
    start: int
    stop: int


def neighbourhoods(rows: Numbers) -> list[Numbers]:
    """Cut ascending rows into groups whose pages are worth one request each."""
    if not len(rows) or rows[-1] - rows[0] - len(rows) < _FAR_ROWS:
        return [rows] if len(rows) else []
    return np.split(rows, np.flatnonzero(np.diff(rows) > _FAR_ROWS) + 1)


def _details(shard: IndexedShard) -> tuple[int, ...]:
    """The kinds of page, besides offsets, that reading the shard needs."""
    if shard.options.lazy or trimming.applies(shard):
        return MEMBERS, KEYS
    return (MEMBERS,) if shard.entry.flags & CHECKSUMS else ()


def fetch_pages(shard: IndexedShard, rows: Numbers) -> Table:
    """Fetch all that reading a neighbourhood of rows needs from the sidecar."""
    start, stop = int(rows[0]), int(rows[-1]) + 1
    table = shard.table(start, stop)
    for kind in _details(shard):
        table.load(kind, start, stop)
    return table


class RangeRequest:
    """Ascending rows of one shard. `start` may be called early, from any thread, to begin the reads."""

    def __init__(self, shard: IndexedShard, rows: Numbers) -> None:
        self._shard, self._rows = shard, rows
        self._trims = trimming.applies(shard) and not shard.options.lazy
        self._lock = threading.Lock()  # never held during a request, so that close() does not wait
        self._waiting: deque[_Span] | None = None
        self._open: deque[tuple[_Span, Reading]] = deque()
        self._padding: ByteStream | None = None

    def is_ready(self) -> bool:
        """Whether `start` would find its pages in the cache, and so not wait."""
        shard = self._shard
        return all(
            shard.pages.holds(shard.folder, shard.entry, kind, page_numbers(int(rows[0]), int(rows[-1]) + 1))
            for kind in (OFFSETS, *_details(shard))
            for rows in neighbourhoods(self._rows)
        )

    def start(self) -> None:
        if self._waiting is None:
            spans = deque(span for rows in neighbourhoods(self._rows) for span in self._spans(rows))
            with self._lock:
                if self._waiting is None:
                    self._waiting = spans
                    self._open_more()
                    if spans or self._open:
                        self._open_padding(spans[-1] if spans else self._open[-1][0])

    def _open_padding(self, last: _Span) -> None:
        """`tar --append` can fit members into the padding at a shard's end, which leaves its size as it was."""
        shard = self._shard
        if last.stop == shard.entry.samples and shard.entry.size > (end := last.table.offset(last.stop)) + _END_MARKER:
            self._padding = shard.storage.open(shard.url, end, end + 512, needs_ranges=bool(shard.options.lazy))

    def _check_padding(self) -> None:
        if self._padding is not None:
            with self._padding as stream:
                if is_header(stream.readall()):
                    raise self._shard.stale("members were added after its last sample")

    def close(self) -> None:
        with self._lock:
            self._waiting = deque()
            if self._padding is not None:
                self._padding.close()
            while self._open:
                self._open.popleft()[1].close()

    def runs(self) -> Iterator[Run]:
        self.start()
        self._check_padding()
        while True:
            with self._lock:
                self._open_more()
                if not self._open:
                    return
                span, reading = self._open.popleft()
            row, _ = yield from self._sound_part(span, reading)
            if row < span.stop:
                yield from self._salvage(span._replace(start=row))

    def _spans(self, rows: Numbers) -> Iterator[_Span]:
        table = fetch_pages(self._shard, rows)
        start, stop = int(rows[0]), int(rows[-1]) + 1
        if stop - start == len(rows):
            stretches = [(start, stop)]
        else:
            gap = LOCAL_GAP if self._shard.storage.is_local(self._shard.url) else REMOTE_GAP
            gap *= not self._shard.options.lazy  # Each lazy member in a gap would cost a request.
            stretches = []
            for first, end in consecutive(rows):
                if stretches and table.offset(first) - table.offset(stretches[-1][1]) <= gap:
                    first = stretches.pop()[0]
                stretches.append((first, end))
        for start, stop in stretches:
            step = trimming.ROWS if self._trims or self._shard.options.lazy else stop - start
            for first in range(start, stop, step):
                yield _Span(table, first, min(stop, first + step))

    def _open_more(self) -> None:
        while self._waiting and len(self._open) < _OPEN_SPANS:
            if self._open and not self._shard.storage.has_room():
                return
            span = self._waiting[0]
            reading = trimming.scan(self._shard, *span) if self._trims else self._scan(span)
            self._open.append((self._waiting.popleft(), reading))

    def _scan(self, span: _Span) -> Reading:
        if self._shard.options.lazy:
            return referring.scan(self._shard, *span)
        return self._shard.scan(span.table.offset(span.start), span.table.offset(span.stop))

    def _sound_part(self, span: _Span, reading: Reading) -> Generator[Run, None, tuple[int, DataError | None]]:
        """Yield a span's rows while they are what the index says. Return the row reached and any damage."""
        table, row, stop = span
        with closing(reading):
            try:
                for run in reading:
                    end = row + len(run.values)
                    if run.damaged:
                        return row, next(value for value in run.values if isinstance(value, DataError))
                    if end == row:
                        continue
                    if end > stop or not table.fits(row, run.keys) or run.cursors[-1] != table.offset(end):
                        return row, None
                    rows, run = choose(run, row, self._rows)
                    if len(rows):
                        yield self._shard.verified(table, rows, run)
                    row = end
                    if row == stop:
                        break
            except ReadError:
                raise
            except DataError as error:
                return row, error
        return row, None

    def _salvage(self, span: _Span) -> Iterator[Run]:
        """Read a span that failed by halves, so that only the damaged samples are lost."""
        stack = [span]
        while stack:
            table, start, stop = span = stack.pop()
            if self._rows.searchsorted(start) == self._rows.searchsorted(stop):
                continue
            row, error = yield from self._sound_part(span, self._scan(span))
            if stop - start > 1:
                middle = (row + stop + 1) // 2
                stack += [_Span(table, middle, stop), _Span(table, row, middle)]
            elif row < stop:
                yield self._lost(table, row, error)

    def _lost(self, table: Table, row: int, error: DataError | None) -> Run:
        key, offset = table.keys(row, row + 1)[0], table.offset(row)
        if isinstance(error, LimitError):
            return Run([error], [key], 0, (), True)
        self._check_neighbours(row)
        cause = error or f"{redact(self._shard.url)}: no sample at byte {offset:,}."
        return Run([DataError(f"The sample {key!r} is lost. {cause}")], [key], 0, (), True)

    def _check_neighbours(self, row: int) -> None:
        """Tell damage from a rewritten shard: what can still be read near `row` must be what was indexed."""
        start, stop = max(0, row - _WITNESSES), min(self._shard.entry.samples, row + _WITNESSES)
        table = self._shard.table(start, stop)
        ends = {(key, table.offset(start + at + 1)) for at, key in enumerate(table.keys(start, stop))}
        keys = {key for key, _ in ends}
        with closing(self._scan(_Span(table, start, stop))) as reading:
            found: list[tuple[str, int, bool]] = []
            try:
                for run in reading:
                    found += zip(run.keys, run.cursors, (isinstance(v, DataError) for v in run.values))
            except ReadError:
                raise
            except DataError:
                pass  # the caller is about to report damage
        before_damage = [damaged for _, _, damaged in islice(found, 1, None)] + [False]
        for (key, cursor, damaged), unsure in zip(found, before_damage):
            if not damaged and (key not in keys or not (unsure or (key, cursor) in ends)):
                raise self._shard.stale(f"the sample {key!r}, which ends at byte {cursor:,}, is not indexed there")
