"""One shard of a dataset, as a task takes it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shardline.sources import tar
from shardline.sources.catalog import Reading
from shardline.sources.errors import DataError
from shardline.sources.hashing import Numbers
from shardline.sources.shards import open_shards
from shardline.sources.shards.catalog import ShardCatalog
from shardline.sources.shards.foreign import Count
from shardline.sources.shards.pages import PageCache
from shardline.sources.shards.shard import Index, IndexedShard
from shardline.sources.storage import Storage, Urls, basename, redact

IndexChoice = bool | str | os.PathLike[str]


@dataclass(frozen=True)
class Shard:
    """A shard with what is known of it: its index, or only a count."""

    storage: Storage
    url: str
    options: tar.TarOptions
    index: Index | None
    count: int | None

    @property
    def name(self) -> str:
        return redact(self.url)

    def indexed(self) -> IndexedShard | None:
        """The shard with its sidecar, if it has one. `StaleIndexError` if its size has changed."""
        if self.index is None:
            return None
        shard = IndexedShard(self.storage, self.url, self.options, *self.index, PageCache(self.storage))
        size = self.storage.stat(self.url).size
        if size not in (None, shard.entry.size):
            raise shard.stale(f"it has {size:,} bytes, not {shard.entry.size:,}")
        return shard

    def read(self, rows: Numbers | None = None) -> Iterator[dict[str, Any] | DataError]:
        """All samples, or some rows of a counted shard, checked against what is known. Damage is among them."""
        reading: Reading
        if self.count:
            claims = [Count(self.count, "The dataset's file of counts")]
            catalog = ShardCatalog(
                self.storage, [self.url], [basename(self.url)], self.options, [self.index], claims, None
            )
            reading = catalog.read(0, np.arange(self.count) if rows is None else rows)
        else:
            self.indexed()
            reading = tar.scan(self.storage, self.url, self.options)
        with closing(reading):
            for run in reading:
                yield from run.values

    def keeping(self, fields: frozenset[str] | None) -> Shard:
        return replace(self, options=replace(self.options, fields=fields))


def find_shards(
    storage: Storage, urls: Urls, options: tar.TarOptions, index: IndexChoice, whole: bool = True
) -> list[Shard]:
    """The shards that `sl.shards` would read."""
    catalog = open_shards(storage, urls, options, index=index, whole=whole)
    counts = [None] * len(catalog.urls) if catalog.counts is None else catalog.counts.tolist()
    return [
        Shard(storage, url, options, found, found.entry.samples if found else count)
        for url, found, count in zip(catalog.urls, catalog.indexes, counts)
    ]


def tied_here(shards: list[Shard]) -> bool:
    """Whether some shard is a stream that only this process has."""
    return any(
        shard.url == "-" or (shard.url.startswith(("/dev/", "/proc/self/")) and "/shm/" not in shard.url)
        for shard in shards
    )
