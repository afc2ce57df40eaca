"""Fetch a sidecar's pages by range, check them, and keep the recent ones."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import TypeVar

from shardline.sources.errors import NotFoundError, StaleIndexError
from shardline.sources.shards import sidecar
from shardline.sources.shards.manifest import sidecar_url
from shardline.sources.shards.sidecar import KEYS, MEMBERS, OFFSETS, PAGE, REINDEX, Entry, Member
from shardline.sources.storage import Storage, redact

T = TypeVar("T")
_Key = tuple[int, int, int]  # a hash that stands for the sidecar, the kind of page, its number

_CACHE_BYTES = 24 << 20
_OVERHEAD = 250  # what Python spends on keeping a page


class PageCache:
    """The most recent pages of any sidecars. Threads that want the same page share one request."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._lock = threading.Lock()
        self._pages: OrderedDict[_Key, bytes] = OrderedDict()
        self._coming: dict[_Key, threading.Event] = {}
        self._bytes = 0

    def holds(self, folder: str, entry: Entry, kind: int, numbers: range) -> bool:
        """Whether `get` would return at once."""
        source = hash((folder, entry))
        return all((source, kind, number) in self._pages for number in numbers)

    def get(
        self, folder: str, entry: Entry, kind: int, numbers: range, place: Callable[[int], tuple[int, int]]
    ) -> list[bytes]:
        """The pages with these numbers, each of which lies in the byte range `place(number)`."""
        found: dict[int, bytes] = {}
        source = hash((folder, entry))
        while len(found) < len(numbers):
            claimed, awaited, done = self._claim([(source, kind, n) for n in numbers], found)
            if done is not None:
                try:
                    found.update(self._fetch(folder, entry, kind, claimed, place))
                finally:
                    self._release([(source, kind, n) for n in claimed], found)
                    done.set()
            for event in awaited:
                event.wait()
        return [found[number] for number in numbers]

    def _claim(
        self, keys: list[_Key], found: dict[int, bytes]
    ) -> tuple[list[int], set[threading.Event], threading.Event | None]:
        claimed, awaited, done = [], set(), None
        with self._lock:
            for key in keys:
                if key[2] in found:
                    continue
                if key in self._pages:
                    found[key[2]] = self._pages[key]
                    self._pages.move_to_end(key)
                elif key in self._coming:
                    awaited.add(self._coming[key])
                else:
                    self._coming[key] = done = done or threading.Event()
                    claimed.append(key[2])
        return claimed, awaited, done

    def _release(self, keys: list[_Key], found: dict[int, bytes]) -> None:
        with self._lock:
            for key in keys:
                del self._coming[key]
                if page := found.get(key[2]):
                    self._pages[key] = page
                    self._bytes += len(page) + _OVERHEAD
            while self._bytes > _CACHE_BYTES:
                self._bytes -= len(self._pages.popitem(last=False)[1]) + _OVERHEAD

    def _fetch(
        self,
        folder: str,
        entry: Entry,
        kind: int,
        numbers: list[int],
        place: Callable[[int], tuple[int, int]],
    ) -> dict[int, bytes]:
        url = sidecar_url(folder, entry.name)
        first, last = place(numbers[0])[0], place(numbers[-1])[1]
        try:
            data = self._storage.read(url, first, last) if first < last < 1 << 50 else b""
        except NotFoundError:
            raise StaleIndexError(
                f"The manifest lists {entry.name}, but {redact(url)} is missing. Copy the "
                f"*{sidecar.SUFFIX} files along with the shards, run `shardline index URLS`, or pass "
                "index=False."
            ) from None
        pages = {}
        for number in numbers:
            start, stop = place(number)
            page = pages[number] = data[start - first : stop - first]
            if len(page) != stop - start or not sidecar.is_sound(page, entry.tag, kind, number):
                raise StaleIndexError(
                    f"{redact(url)} is damaged at byte {start:,}, or is not the index that the manifest "
                    f"describes: was the shard rewritten? {REINDEX}"
                )
        return pages


def page_numbers(start: int, stop: int) -> range:
    """The pages that hold the rows [start, stop)."""
    return range(start // PAGE, (stop - 1) // PAGE + 1)


def _offset_page(number: int) -> tuple[int, int]:
    start = sidecar.HEADER_BYTES + number * sidecar.PAGE_BYTES
    return start, start + sidecar.PAGE_BYTES


class Table:
    """What a sidecar says about the rows [start, stop) of its shard. Making one may wait for a request."""

    def __init__(self, cache: PageCache, folder: str, entry: Entry, start: int, stop: int) -> None:
        self._cache, self._folder, self._entry = cache, folder, entry
        self._first = start // PAGE
        self._pages = cache.get(folder, entry, OFFSETS, page_numbers(start, stop), _offset_page)

    def _slot(self, row: int) -> tuple[bytes, int]:
        at = min(row // PAGE - self._first, len(self._pages) - 1)
        return self._pages[at], row - (self._first + at) * PAGE

    def offset(self, row: int) -> int:
        """Where the sample begins in the uncompressed tar. `stop` gives the end of the last one."""
        return sidecar.offset_at(*self._slot(row))

    def fits(self, row: int, keys: list[str]) -> bool:
        """Whether `keys` are those of the samples from `row` on."""
        before, after = sidecar.mark_at(*self._slot(row)), sidecar.mark_at(*self._slot(row + len(keys)))
        return sidecar.extend_mark(before, keys) == after

    def keys(self, start: int, stop: int) -> list[str]:
        """The keys of the rows [start, stop)."""
        return self._details(KEYS, start, stop, sidecar.parse_keys)

    def members(self, start: int, stop: int) -> list[list[Member]]:
        """The members of each of the rows [start, stop)."""
        return self._details(MEMBERS, start, stop, sidecar.parse_members)

    def load(self, kind: int, start: int, stop: int) -> list[bytes]:
        """The pages of keys or members for the rows [start, stop), which stay in the cache."""
        return self._cache.get(
            self._folder,
            self._entry,
            kind,
            page_numbers(start, stop),
            lambda number: sidecar.pointer(self._pages[number - self._first], kind),
        )

    def _details(self, kind: int, start: int, stop: int, parse: Callable[[bytes, int], list[T]]) -> list[T]:
        values: list[T] = []
        for number, page in zip(page_numbers(start, stop), self.load(kind, start, stop)):
            try:
                values += parse(page, min(PAGE, self._entry.samples - number * PAGE))
            except ValueError as error:
                where = redact(sidecar_url(self._folder, self._entry.name))
                raise StaleIndexError(f"{where} is malformed ({error}). {REINDEX}") from None
        return values[start % PAGE : start % PAGE + stop - start]
