"""Read an alignment's values by sample number, and keep the recent pages."""

from __future__ import annotations

import os
import tempfile
import threading
import weakref
import zlib
from bisect import bisect_right
from collections import OrderedDict
from functools import partial
from typing import Any

import numpy as np

from shardline.sources.descriptors import read_at
from shardline.sources.errors import DataError, UsageError
from shardline.sources.extras import require
from shardline.sources.hashing import Numbers
from shardline.sources.joins import store
from shardline.sources.shards.background import Hints, concurrently
from shardline.sources.storage import Storage, redact

_CACHE_BYTES = 32 << 20
_MOST_AHEAD = 64  # pages of one column for one request
_OVERHEAD = 600  # what Python and Arrow spend on keeping a page


class StoredFile:
    """An alignment at a URL."""

    def __init__(self, storage: Storage, url: str) -> None:
        self._storage, self._url, self.name, self.is_local = storage, url, redact(url), storage.is_local(url)

    def size(self) -> int:
        if (size := self._storage.stat(self._url).size) is None:
            raise UsageError(f"{self.name} has no known size, but is read by byte range. Store it elsewhere.")
        return size

    def read(self, start: int, stop: int) -> bytes:
        if self.is_local:  # It saves two copies, which count when a whole column is read.
            with self._storage.open(self._url) as stream:
                if stream.descriptor is not None:
                    return read_at(stream.descriptor, start, stop)
        return self._storage.read(self._url, start, stop)


class TemporaryFile:
    """An alignment in a file without a name. Forked processes share it, and a pickle holds its bytes."""

    name, is_local = "in a temporary file", True

    def __init__(self, data: bytes = b"") -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.write(data)

    def __reduce__(self) -> tuple[Any, ...]:
        return TemporaryFile, (self.read(0, self.size()),)

    def write(self, data: bytes) -> None:
        self._file.write(data)
        self._file.flush()

    def size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def read(self, start: int, stop: int) -> bytes:
        return read_at(self._file.fileno(), start, stop)


class _Local:
    """What belongs to one process: a forked child has its parent's locks, but not its threads."""

    def __init__(self) -> None:
        self.lock, self.hints, self.nbytes = threading.Lock(), Hints(), 0
        self.pages: OrderedDict[tuple[str, int], tuple[Any, int]] = OrderedDict()
        self.fetching: weakref.WeakValueDictionary[tuple[str, int], threading.Semaphore] = weakref.WeakValueDictionary()

    def alone(self, column: str, page: int) -> threading.Semaphore:
        """Held during a request, so that threads that want the same bytes make only one."""
        with self.lock:
            return self.fetching.setdefault((column, page), threading.Semaphore())


class Alignment:
    """An open alignment. Samples are numbered through all its parts. It is thread-safe, pickles and forks."""

    def __init__(self, file: StoredFile | TemporaryFile) -> None:
        self.file, self.footer = file, store.read_footer(file.read, file.size(), file.name)
        self._directories: dict[str, store.Directory] = {}
        self._locals: dict[int, _Local] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_locals": {}, "_directories": {}}

    def _local(self) -> _Local:
        return self._locals.get(os.getpid()) or self._locals.setdefault(os.getpid(), _Local())

    @property
    def hints(self) -> Hints:
        """Runs work in the background, in this process."""
        return self._local().hints

    def directory(self, column: str) -> store.Directory:
        if column not in self._directories:
            with self._local().alone(column, -1):
                if column not in self._directories:
                    self._directories[column] = store.read_directory(
                        self.file.read, self.footer, column, self.file.name
                    )
        return self._directories[column]

    def _fetch(self, column: str, start: int, stop: int) -> list[Any]:
        """The pages [start, stop), in one request."""
        pyarrow, directory = require("pyarrow", "parquet"), self.directory(column)
        offsets, pages = directory.offsets[start : stop + 1].tolist(), []
        data = memoryview(self.file.read(offsets[0], offsets[-1]))
        for at, end, crc in zip(offsets, offsets[1:], directory.crcs[start:stop].tolist()):
            page = data[at - offsets[0] : end - offsets[0]]
            if zlib.crc32(page) != crc:
                raise store.damaged(self.file.name, at)
            pages.append(pyarrow.ipc.read_record_batch(pyarrow.py_buffer(page), directory.schema).column(0))
            pages[-1].validate(full=True)  # pyarrow trusts the offsets in an array
        return pages

    def stretch(self, column: str, start: int, stop: int) -> list[Any]:
        """The samples [start, stop) as arrays. They pass the cache by."""
        if start == stop:
            return []
        firsts = self.directory(column).firsts
        first, last = self._pages_of(column, np.array([start, stop - 1])).tolist()
        pages = self._fetch(column, first, last + 1)
        pages[-1] = pages[-1].slice(0, stop - firsts[last])
        return [pages[0].slice(start - firsts[first]), *pages[1:]]

    def page(self, column: str, number: int) -> Any:
        local, key = self._local(), (column, number)
        with local.lock:
            if kept := local.pages.get(key):
                local.pages.move_to_end(key)
                return kept[0]
        with local.alone(column, number):
            if kept := local.pages.get(key):
                return kept[0]
            (page,) = self._fetch(column, number, number + 1)
            size = page.get_total_buffer_size() + _OVERHEAD
            with local.lock:
                local.pages[key] = page, size
                local.nbytes += size
                while local.nbytes > _CACHE_BYTES:
                    local.nbytes -= local.pages.popitem(last=False)[1][1]
            return page

    def _pages_of(self, column: str, samples: Numbers) -> Numbers:
        return self.directory(column).firsts.searchsorted(samples, "right") - 1

    def lacking(self, column: str, samples: Numbers) -> list[int]:
        """The pages of `samples` that are not in the cache."""
        pages = self._local().pages
        return [page for page in np.unique(self._pages_of(column, samples)).tolist() if (column, page) not in pages]

    def holds(self, column: str, samples: Numbers) -> bool:
        """Whether `values` would not wait for the network."""
        return self.file.is_local or (column in self._directories and not self.lacking(column, samples))

    def values(self, column: str, samples: list[int]) -> tuple[list[Any], int]:
        """A new Python value for each of `samples`, which may come in any order, and about their size in bytes.

        It runs for every few samples, so the usual case, neighbours on one page, takes few calls.
        """
        if not self.file.is_local and len(lacking := self.lacking(column, np.array(samples))) > 1:
            list(concurrently(lambda number: self.page(column, number), lacking[:_MOST_AHEAD]))
        directory, values, nbytes, at = self.directory(column), [], 0, 0
        firsts, offsets = directory.firsts.data, directory.offsets.data
        while at < len(samples):
            number, stop = bisect_right(firsts, samples[at]) - 1, at + 1
            first, beyond = firsts[number], firsts[number + 1]
            while stop < len(samples) and first <= samples[stop] < beyond:
                stop += 1
            page, own, count = self.page(column, number), samples[at:stop], stop - at
            are_neighbours = own == [*range(own[0], own[0] + count)]
            chosen = page.slice(own[0] - first, count) if are_neighbours else page.take(np.array(own) - first)
            try:
                values += chosen.to_pylist()
            except (ValueError, OverflowError) as error:
                raise DataError(
                    f"The joined column {column!r} holds a value that Python cannot: {error} "
                    "Give it another type, or leave it out with columns=."
                ) from None
            nbytes += count * (offsets[number + 1] - offsets[number]) // (beyond - first)
            at += count
        return values, nbytes

    def expect(self, column: str, samples: Numbers) -> None:
        """Fetch the first pages of `samples` in the background, if they are remote."""

        def ask() -> None:
            for number in self.lacking(column, samples)[:_MOST_AHEAD]:
                self.hints.add(partial(self.page, column, number))

        if not self.file.is_local:
            self.hints.add(ask)
