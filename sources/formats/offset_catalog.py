"""Read any rows of scanned files, by the offsets in their index."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from shardline.sources.catalog import Reading, Run, block_of
from shardline.sources.errors import DataError, LimitError, ReadError, StaleIndexError, UsageError
from shardline.sources.formats.base import BLOCK_BYTES, FileCatalog
from shardline.sources.formats.content import CHUNK_BYTES, ScannedCatalog
from shardline.sources.formats.offset_files import PAGE, Entry, decode_page
from shardline.sources.formats.spans import Spans
from shardline.sources.hashing import Numbers
from shardline.sources.shards.background import Hints
from shardline.sources.shards.sidecar import REINDEX
from shardline.sources.storage import Storage, redact

_PAGES_HELD = 1024  # 32 MB
# To parse a gap of up to so many samples and bytes costs less than to begin anew after it.
_GAP_ROWS, _GAP_BYTES = 16, 4096


class Sidecar(NamedTuple):
    """Where a file's offsets are stored."""

    url: str
    entry: Entry


class _Pages:
    """One process's pages of offsets. Threads that want the same page fetch it once."""

    def __init__(self, storage: Storage, sidecars: Sequence[Sidecar]) -> None:
        self._storage, self._sidecars, self.hints = storage, sidecars, Hints()
        self._slot = lru_cache(_PAGES_HELD)(lambda part, number: (threading.Lock(), list[Numbers]()))

    def get(self, part: int, number: int) -> Numbers:
        lock, held = self._slot(part, number)
        with lock:
            if not held:
                url, entry = self._sidecars[part]
                try:
                    data = self._storage.read(url, entry.page_start(number), entry.page_start(number + 1))
                except ReadError as error:
                    if isinstance(error, FileNotFoundError):
                        raise StaleIndexError(f"{redact(url)} is missing. {REINDEX}") from None
                    raise
                held.append(decode_page(data, entry, number, redact(url)))
            return held[0]

    def spans(self, part: int, rows: Numbers) -> tuple[Numbers, Numbers]:
        """Where each of `rows` begins, and where the row after it does."""
        starts, stops = np.empty(len(rows), np.int64), np.empty(len(rows), np.int64)
        cuts = [0, *(np.flatnonzero(np.diff(rows // PAGE)) + 1).tolist(), len(rows)] if len(rows) else []
        for first, beyond in pairwise(cuts):
            page, slots = self.get(part, int(rows[first]) // PAGE), rows[first:beyond] % PAGE
            starts[first:beyond], stops[first:beyond] = page[slots], page[slots + 1]
        return starts, stops


class IndexedCatalog(FileCatalog):
    """The samples of a scanned catalog, with a part for each file. Whatever is read is checked against the index."""

    sharing_remedy = "decompress the files, or split them into more"

    def __init__(self, scanned: ScannedCatalog, sidecars: Sequence[Sidecar], in_blocks: bool) -> None:
        self.storage, self.files, self.urls = scanned.storage, scanned.files, scanned.urls
        self.facts = {name: fact for name, fact in scanned.facts.items() if name != "part_bytes"}
        self.names, self.scanned, self._sidecars = [file.name for file in self.files], scanned, sidecars
        self.counts = np.array([entry.samples for _, entry in sidecars], np.int64)
        self.nbytes = sum(entry.size for _, entry in sidecars)
        if in_blocks and all(entry.plain for _, entry in sidecars):
            self.block = block_of(int(self.counts.sum()), self.nbytes, BLOCK_BYTES)
        self._by_process: dict[int, _Pages] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_by_process": {}}

    @property
    def pages(self) -> _Pages:
        held, process = self._by_process, os.getpid()
        return held.get(process) or held.setdefault(process, _Pages(self.storage, self._sidecars))

    def keys(self, part: int, rows: Numbers) -> list[Any]:
        return list((self.pages.spans(part, rows)[0] + self.files[part].first_key).tolist())

    def expect(self, part: int, rows: Numbers) -> None:
        if self.files[part].plain and not self.storage.is_direct(self.urls[part]):
            self.pages.hints.add(partial(self.scanned.prepare, part))
        if not self.storage.is_direct(self._sidecars[part].url):
            for number in np.unique(rows // PAGE)[:8].tolist():
                self.pages.hints.add(partial(self.pages.get, part, number))

    def close(self) -> None:
        self.pages.hints.clear()

    def read(self, part: int, rows: Numbers) -> Reading:
        if not len(rows):
            return Reading(iter(()))
        entry = self._sidecars[part].entry
        if rows.min() < 0 or rows.max() >= entry.samples:
            raise UsageError(
                f"Rows {rows.min()} to {rows.max()} are not among the {entry.samples} of {self.names[part]}."
            )
        if (np.diff(rows) <= 0).any():
            return self._read_in_turn(part, rows)
        if not self.files[part].plain:
            reading = self.scanned.scan_file(part)
            return Reading(self._chosen(part, rows, iter(reading)), reading.close)
        request = _Request(self, part, rows)
        if not self.storage.is_direct(self.urls[part]):
            self.pages.hints.add(request.start, urgent=True)
        return Reading(request.runs(), request.close)

    def _read_in_turn(self, part: int, rows: Numbers) -> Reading:
        """Rows in any order. One that comes twice is parsed twice, so that its copies share nothing."""
        order, rounds = np.argsort(rows, kind="stable"), []
        while len(order):
            is_first = np.append(True, np.diff(rows[order]) > 0)
            rounds.append((order[is_first], self.read(part, rows[order[is_first]])))
            order = order[~is_first]

        def runs() -> Iterator[Run]:
            values: list[Any] = [None] * len(rows)
            nbytes, damaged = 0, False
            for places, reading in rounds:
                remaining = iter(places.tolist())
                for run in reading:
                    nbytes, damaged = nbytes + run.nbytes, damaged or run.damaged
                    for value, place in zip(run.values, remaining):
                        values[place] = value
            yield Run(values, self.keys(part, rows), nbytes, (), damaged)

        return Reading(runs(), *(reading.close for _, reading in rounds))

    def _chosen(self, part: int, rows: Numbers, runs: Iterator[Run]) -> Iterator[Run]:
        """`rows` of a scan of the whole file. After the file's last row it goes on, to meet a checksum or more rows."""
        count, at = self._sidecars[part].entry.samples, 0
        for run in runs:
            beyond = at + len(run.values)
            first, last = np.searchsorted(rows, [at, beyond]).tolist()
            if beyond > count:
                raise self.stale(part, run.keys[count - at])
            if first < last:
                chosen = _only(run, rows[first:last] - at)
                if list(chosen.keys) != self.keys(part, rows[first:last]):
                    raise self.stale(part, chosen.keys[0])
                yield chosen
            if (at := beyond) > rows[-1] < count - 1:
                return
        if at < count:
            raise self.stale(part, self.keys(part, np.array([at]))[0])

    def stale(self, part: int, key: int, cause: object = "") -> StaleIndexError:
        """The error for samples that are not where the index has them."""
        return StaleIndexError(
            f"{self.names[part]} does not hold the samples that its index has from byte "
            f"{key - self.files[part].first_key:,} on: it is damaged or has changed. " + f"{cause} {REINDEX}".lstrip()
        )


def _only(run: Run, places: Numbers) -> Run:
    if len(places) == len(run.values):
        return run._replace(cursors=())
    chosen = places.tolist()
    values, keys = [run.values[n] for n in chosen], [run.keys[n] for n in chosen]
    damaged = run.damaged and any(isinstance(value, DataError) for value in values)
    return Run(values, keys, run.nbytes * len(values) // len(run.values), (), damaged)


class _Request:
    """Ascending rows of a plain file, in stretches that are each parsed at once."""

    def __init__(self, catalog: IndexedCatalog, part: int, rows: Numbers) -> None:
        self._catalog, self._part, self._rows = catalog, part, rows
        self._lock, self._closed = threading.Lock(), False
        self._spans: Spans | None = None

    def start(self) -> Spans | None:
        """Look the rows up and ask for their bytes, on whichever thread comes first."""
        if self._spans is not None or self._closed:
            return self._spans
        catalog, part, rows = self._catalog, self._part, self._rows
        starts, stops = catalog.pages.spans(part, rows)
        breaks = (np.diff(rows) > _GAP_ROWS) | (starts[1:] - stops[:-1] > _GAP_BYTES)
        breaks |= np.diff((starts - starts[0]) // CHUNK_BYTES) > 0
        cuts = np.concatenate([[0], np.flatnonzero(breaks) + 1, [len(rows)]])
        with self._lock:
            if self._spans is None and not self._closed:
                self._cuts, self._starts = cuts.tolist(), starts
                firsts = np.maximum(starts[cuts[:-1]] - catalog.scanned.lead, 0)
                self._spans = Spans(catalog.storage, catalog.files[part], firsts, stops[cuts[1:] - 1])
        return self._spans

    def runs(self) -> Iterator[Run]:
        if (spans := self.start()) is None:
            return
        with closing(spans):
            for piece in spans:
                run = Run([], [], 0)
                for number, (start, stop) in enumerate(zip(piece.starts.tolist(), piece.stops.tolist()), piece.first):
                    more = self._stretch(number, piece.data[start:stop], piece.offset + start)
                    run = _extended(run, more)
                    if run.nbytes >= CHUNK_BYTES:
                        yield run
                        run = Run([], [], 0)
                if run.values:
                    yield run

    def _stretch(self, number: int, data: bytes, offset: int) -> Run:
        catalog, part = self._catalog, self._part
        first, beyond = self._cuts[number : number + 2]
        rows, starts, first_key = self._rows[first:beyond], self._starts[first:beyond], catalog.files[part].first_key
        whole, start = Run([], [], 0), int(starts[0])
        try:
            for run in catalog.scanned.parse_range(part, data, offset, start):
                whole = _extended(whole, run)
        except (ReadError, LimitError):
            raise
        except DataError as error:
            raise catalog.stale(part, first_key + start, error) from None
        if len(whole.values) == rows[-1] - rows[0] + 1:
            chosen = _only(whole, rows - rows[0])
            if chosen.keys == (starts + first_key).tolist():
                return chosen
        raise catalog.stale(part, first_key + start)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._spans is not None:
                self._spans.close()


def _extended(run: Run, more: Run) -> Run:
    """`run`'s own lists grow."""
    run.values.extend(more.values)
    run.keys.extend(more.keys)
    return Run(run.values, run.keys, run.nbytes + more.nbytes, (), run.damaged or more.damaged)
