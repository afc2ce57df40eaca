"""A dataset of tar shards, as the planner sees it."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from functools import cached_property, partial
from typing import Any

import numpy as np

from shardline.sources import tar
from shardline.sources.catalog import Catalog, Reading, Run, block_of
from shardline.sources.errors import (
    DataError,
    NotFoundError,
    ShardlineError,
    ShardlineWarning,
    StaleIndexError,
    UsageError,
)
from shardline.sources.hashing import Numbers, digest
from shardline.sources.shards import counting, referring
from shardline.sources.shards.background import Hints, concurrently
from shardline.sources.shards.foreign import Count, wrong_count
from shardline.sources.shards.pages import PageCache
from shardline.sources.shards.ranges import RangeRequest, fetch_pages, neighbourhoods
from shardline.sources.shards.shard import Index, IndexedShard
from shardline.sources.shards.sidecar import COMPRESSED, PAGE
from shardline.sources.storage import Storage, redact

_MOST_MEASURED = 512  # Orders rest on it.


class ShardCatalog(Catalog):
    """Each shard is a part. It pickles, and works after a fork.

    Attributes:
        urls: Each shard's URL, with its credentials.
        indexes: Each shard's index, if it has one.
    """

    def __init__(
        self,
        storage: Storage,
        urls: list[str],
        basenames: list[str],
        options: tar.TarOptions,
        indexes: list[Index | None],
        claims: list[Count] | None,
        block_bytes: int | None,
    ) -> None:
        self.urls, self.indexes = urls, indexes
        self.names = [redact(url) if "@" in url or "?" in url or "pipe:" in url else url for url in urls]
        self.resumable = not any(url == "-" or url.startswith(("/dev/stdin", "/dev/fd/")) for url in urls)
        self._storage, self._basenames, self._options, self._claims = storage, basenames, options, claims
        self._local: tuple[int, PageCache, Hints] | None = None
        entries = [index.entry for index in indexes if index is not None]
        if len(entries) == len(urls):
            self.counts = np.array([entry.samples for entry in entries], np.int64)
            self.nbytes = sum(entry.size for entry in entries)
            if block_bytes and not any(entry.flags & COMPRESSED for entry in entries):
                self.block = block_of(int(self.counts.sum()), self.nbytes, block_bytes)
        elif claims is not None:
            self.counts = np.array([claim.samples for claim in claims], np.int64)
        if self.counts is not None and not self.counts.any():  # no reading will ever check these
            self._check_empty(range(len(urls)))
        if options.lazy:
            self._check_lazy()

    def _check_lazy(self) -> None:
        for url, index in zip(self.urls, self.indexes):
            referring.check_shard(url, index)

        def fields(part: int) -> set[str]:
            if (shard := self._indexed(part)) is None or not (rows := min(shard.entry.samples, PAGE)):
                return set()
            return {member.field for sample in shard.table(0, rows).members(0, rows) for member in sample}

        parts = sorted({len(self.urls) * number // 4 for number in range(4)} | {len(self.urls) - 1})
        self._options.lazy.warn_if_unmatched(set[str]().union(*concurrently(fields, parts)), self.names[0])

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_local": None}

    def _own(self) -> tuple[int, PageCache, Hints]:
        """What belongs to this process: a forked child has its parent's locks, but not its threads."""
        local = self._local
        if local is None or local[0] != os.getpid():
            local = self._local = os.getpid(), PageCache(self._storage), Hints()
        return local

    def _indexed(self, part: int) -> IndexedShard | None:
        index = self.indexes[part]
        return index and IndexedShard(self._storage, self.urls[part], self._options, *index, self._own()[1])

    def describe(self) -> dict[str, Any]:
        return dict(self._description)

    @cached_property
    def _description(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"shards": len(self.urls), "names": digest(self._basenames)}
        if self.counts is not None:
            facts |= {"samples": int(self.counts.sum()), "counts": digest(self.counts.tolist())}
        if self.block is None:
            parts = sorted({0, len(self.urls) // 2, len(self.urls) - 1})
            return facts | {"sizes": list(concurrently(self._size, parts))}
        entries = [index.entry for index in self.indexes if index is not None]
        return facts | {"sizes": digest([e.size for e in entries]), "keys": digest([e.mark for e in entries])}

    def _size(self, part: int) -> int | None:
        if index := self.indexes[part]:
            return index.entry.size
        with suppress(NotFoundError):  # reading it raises, where on_error applies
            if self._storage.seekable(self.urls[part]):
                return self._storage.stat(self.urls[part]).size
        return None

    @cached_property
    def sizes(self) -> Any:
        """Each costs a request, and very many shards even out by their number."""
        if len(self.urls) > _MOST_MEASURED:
            return None
        return [size or 0 for size in concurrently(self._size, range(len(self.urls)))]

    def progress(self, part: int, cursor: int) -> float:
        size = self.sizes[part] if self.sizes and self._basenames[part].endswith(".tar") else 0
        return min(cursor / size, 1.0) if size else super().progress(part, cursor)

    def scan(self, part: int, cursor: int) -> Reading:
        return tar.scan(self._storage, self.urls[part], self._options, cursor)

    def expect(self, part: int, rows: Numbers) -> None:
        shard = self._indexed(part)
        if shard and not shard.entry.flags & COMPRESSED and not self._storage.is_local(shard.folder):
            for near in neighbourhoods(rows if _ascend(rows) else np.unique(rows)):
                self._own()[2].add(partial(fetch_pages, shard, near))

    def close(self) -> None:
        """Forget what `expect` announced and has not been fetched. The catalog stays usable."""
        self._own()[2].clear()

    def read(self, part: int, rows: Numbers) -> Reading:
        if not len(rows):
            return Reading(iter(()))
        if not _ascend(rows):
            distinct, places = np.unique(rows, return_inverse=True)
            reading = self.read(part, distinct)
            return Reading(_reordered(reading, places.tolist()), reading.close)
        count = self._check_rows(part, rows)
        reading = self._read(part, rows, count)
        if rows[-1] == count - 1 and part in self._empty_neighbours:
            return Reading(self._after_checks(self._empty_neighbours[part], reading), reading.close)
        return reading

    def _check_rows(self, part: int, rows: Numbers) -> int:
        count = 0 if self.counts is None else int(self.counts[part])
        if rows[0] < 0 or rows[-1] >= count:
            raise UsageError(f"Rows {rows[0]} to {rows[-1]} are not among the {count} known of {self.names[part]}.")
        return count

    def _read(self, part: int, rows: Numbers, count: int) -> Reading:
        shard = self._indexed(part)
        if shard is None:
            reading = tar.scan(self._storage, self.urls[part], self._options, count=count)
            chosen = counting.rows_of(iter(reading), rows, count, partial(self._wrong, part))
            return Reading((run for _, run in chosen), reading.close)
        if shard.entry.flags & COMPRESSED:
            reading = shard.scan()
            return Reading(counting.indexed_rows(shard, reading, rows), reading.close)
        request = RangeRequest(shard, rows)
        if self._storage.is_local(shard.folder) or request.is_ready():
            with suppress(ShardlineError):  # raised again when the reading's turn comes
                request.start()
        else:
            self._own()[2].add(request.start, urgent=True)
        return Reading(request.runs(), request.close)

    def _wrong(self, part: int, found: str) -> StaleIndexError:
        claim = self._claims[part] if self._claims else Count(0, "Its index")
        return wrong_count(self.names[part], claim, found)

    @cached_property
    def _empty_neighbours(self) -> dict[int, list[int]]:
        """Nobody reads a shard counted as empty, so the reader of a neighbour's last row checks it."""
        neighbours: dict[int, list[int]] = {}
        if self.counts is not None:
            full, empty = np.flatnonzero(self.counts), np.flatnonzero(self.counts == 0)
            for owner, part in zip(full[np.maximum(0, full.searchsorted(empty) - 1)].tolist(), empty.tolist()):
                neighbours.setdefault(owner, []).append(part)
        return neighbours

    def _after_checks(self, empty: list[int], reading: Reading) -> Iterator[Run]:
        self._check_empty(empty)
        yield from reading

    def _check_empty(self, parts: Sequence[int]) -> None:
        for part, error in zip(parts, concurrently(self._look_into_empty, parts)):
            if error is not None:  # raising it would lose the neighbour's samples
                message = f"{self.names[part]} is counted as empty, which could not be confirmed: {error}"
                warnings.warn(message, ShardlineWarning, stacklevel=2)

    def _look_into_empty(self, part: int) -> DataError | None:
        shard = self._indexed(part)
        reading = shard.scan() if shard else tar.scan(self._storage, self.urls[part], self._options, count=0)
        damage = None
        try:
            with closing(reading):
                for value in (value for run in reading for value in run.values):
                    if not isinstance(value, DataError):
                        raise self._wrong(part, "some")
                    damage = damage or value
        except DataError as error:
            return error
        return damage

    def keys(self, part: int, rows: Numbers) -> list[Any]:
        shard = self._indexed(part)
        if shard is None:
            return super().keys(part, rows)
        if not len(rows):
            return []
        if not _ascend(rows):
            distinct, places = np.unique(rows, return_inverse=True)
            keys = self.keys(part, distinct)
            return [keys[place] for place in places.tolist()]
        if rows[0] < 0 or rows[-1] >= shard.entry.samples:
            raise UsageError(f"{self.names[part]} has only {shard.entry.samples} samples.")
        keys = []
        for near in neighbourhoods(rows):
            start, stop = int(near[0]), int(near[-1]) + 1
            found = shard.table(start, stop).keys(start, stop)
            keys += found if len(found) == len(near) else [found[at] for at in (near - start).tolist()]
        return keys


def _ascend(rows: Numbers) -> bool:
    return len(rows) < 2 or bool((rows[1:] > rows[:-1]).all())


def _reordered(reading: Reading, places: list[int]) -> Iterator[Run]:
    runs = list(reading)
    values = [value for run in runs for value in run.values]
    keys = [key for run in runs for key in run.keys]
    # A row may be asked for twice, and a stage may change a sample in place.
    copies = [values[at] if isinstance(values[at], DataError) else dict(values[at]) for at in places]
    nbytes, damaged = sum(run.nbytes for run in runs), any(run.damaged for run in runs)
    yield Run(copies, [keys[at] for at in places], nbytes, (), damaged)
