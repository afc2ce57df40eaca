"""The table at the start of an MDS shard: as uint32, the number of samples, where each starts, and the file's size."""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np

from shardline.sources.errors import DataError
from shardline.sources.formats.files import File, impostor
from shardline.sources.formats.spans import Piece, Spans
from shardline.sources.hashing import Numbers
from shardline.sources.storage import Storage

PAGE_ROWS, _MOST_PAGES, _THREADS = 8192, 1024, 16  # 32 MB at most


def check_size(name: str, size: int | None, listed: int, head: bytes) -> None:
    """Raise unless the file, which starts with `head`, has the size that the index gives."""
    if size not in (None, listed):
        if problem := impostor(head[:512]):
            raise DataError(f"{name} is {problem}")
        raise DataError(
            f"{name} ends at byte {size:,}, and its index.json says {listed:,}. "
            "It is cut short, or belongs to another index. Copy both again."
        )


def parse_offsets(file: File, count: int, first: int, rows: int, data: bytes) -> Any:
    """The `rows + 1` edges of the samples from `first` on. `data` starts at byte `4 * first` of the file."""
    if len(data) < 4 * (rows + 2):
        raise DataError(f"{file.name} ends before byte {4 * (first + rows + 2):,}. It is cut short: copy it again.")
    table = np.frombuffer(data, "<u4", rows + 2)
    if first == 0 and table[0] != count:
        raise DataError(
            f"{file.name} says at byte 0 that it has {table[0]:,} samples, and its index.json says {count:,}. "
            "It is damaged, or belongs to another index. Copy both again."
        )
    edges = table[1:]
    wrong = (edges < 4 * (count + 2)) | (edges > (file.size or 0))
    wrong[1:] |= edges[1:] < edges[:-1]
    wrong[-1] |= first + rows == count and edges[-1] != file.size
    if wrong.any():
        at = 4 * (first + 1 + int(wrong.argmax()))
        raise DataError(f"{file.name}: its table of offsets is damaged near byte {at:,}. Copy the file again.")
    return edges


def _pages(rows: Numbers) -> list[int]:
    return list(np.unique(rows // PAGE_ROWS).tolist())


class Offsets:
    """Reads tables a page at a time. Remote pages are fetched on threads, and the latest are kept."""

    def __init__(self, storage: Storage) -> None:
        self.storage, self._process, self._lock = storage, os.getpid(), threading.Lock()
        self._kept: OrderedDict[tuple[str, int], Future[Any]] = OrderedDict()
        self._pool: ThreadPoolExecutor | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Offsets, (self.storage,)

    def _read(self, file: File, count: int, page: int) -> Any:
        first = page * PAGE_ROWS
        rows = min(PAGE_ROWS, count - first)
        with self.storage.open(file.url, 4 * first, 4 * (first + rows + 2)) as stream:
            data = stream.readall()
            if stream.size not in (None, file.size):
                check_size(file.name, stream.size, file.size or 0, self.storage.read(file.url, 0, 512))
        return parse_offsets(file, count, first, rows, data)

    def request(self, file: File, count: int, rows: Numbers) -> dict[int, Future[Any]]:
        """Start on the pages that `rows` need, without waiting. A local file needs no head start."""
        if self.storage.is_direct(file.url):
            return {}
        if self._process != os.getpid():  # A fork has none of the threads.
            vars(self).update(vars(Offsets(self.storage)))
        found = {}
        with self._lock:
            self._pool = self._pool or ThreadPoolExecutor(_THREADS, "shardline-offsets")
            for page in _pages(rows):
                future = self._kept.pop((file.url, page), None)
                if future is None or future.cancelled() or (future.done() and future.exception()):
                    future = self._pool.submit(self._read, file, count, page)
                found[page] = self._kept[file.url, page] = future
            while len(self._kept) > _MOST_PAGES:
                self._kept.popitem(last=False)
        return found

    def ranges(self, file: File, count: int, rows: Numbers, asked: dict[int, Future[Any]]) -> tuple[Numbers, Numbers]:
        """Where `rows`, which ascend, start and stop. `asked` is what `request` gave."""
        starts, stops = np.empty((2, len(rows)), np.int64)
        for page in _pages(rows):
            edges = None
            with suppress(CancelledError):
                edges = asked[page].result() if page in asked else None
            edges = self._read(file, count, page) if edges is None else edges
            within = slice(*np.searchsorted(rows, [page * PAGE_ROWS, (page + 1) * PAGE_ROWS]))
            own = rows[within] - page * PAGE_ROWS
            starts[within], stops[within] = edges[own], edges[own + 1]
        if (np.diff(starts) < 0).any() or (np.diff(stops) < 0).any():
            raise DataError(f"{file.name}: its table of offsets, from byte 4 on, is damaged. Copy the file again.")
        return starts, stops

    def close(self) -> None:
        """Drop the requests that have not begun, and let the threads end."""
        if self._process == os.getpid():
            with self._lock:
                pool, self._pool = self._pool, None
            if pool:
                pool.shutdown(wait=False, cancel_futures=True)


class Rows:
    """The pieces that hold some rows. Remote ones are asked for as soon as their offsets have arrived."""

    def __init__(self, offsets: Offsets, file: File, count: int, rows: Numbers) -> None:
        self._asked = asked = offsets.request(file, count, rows)
        self._make: Callable[[], Spans] = lambda: Spans(
            offsets.storage, file, *offsets.ranges(file, count, rows, asked)
        )
        self._spans: Spans | None = None
        self._lock, self._is_taken = threading.Lock(), False
        for future in asked.values():
            future.add_done_callback(self._start_early)

    def _start_early(self, _: object) -> None:
        if all(future.done() and not future.cancelled() for future in self._asked.values()):
            with self._lock, suppress(Exception):  # Reading tries again, and raises it.
                if not self._is_taken:
                    self._spans = self._spans or self._make()

    def __iter__(self) -> Iterator[Piece]:
        with self._lock:
            self._is_taken = True
        self._spans = self._spans or self._make()
        return iter(self._spans)

    def close(self) -> None:
        """Release the requests that are under way."""
        with self._lock:
            self._is_taken = True
        if self._spans:
            self._spans.close()
