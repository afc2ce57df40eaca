"""See what a dataset holds. Indexed shards are not read, and of others only the headers are."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardline.sources import tar
from shardline.sources.errors import DataError, NotFoundError
from shardline.sources.shards.sidecar import CHECKSUMS, COMPRESSED, PAGE
from shardline.sources.storage import Storage, Urls
from shardline.sources.tar.options import KeyRule
from shardline.tools.jobs.progress import Meter, Report
from shardline.tools.jobs.runner import Runner
from shardline.tools.shard import IndexChoice, Shard, find_shards, tied_here

_ROWS = 256 * PAGE  # of an index at a time

_Rows = Iterator[tuple[str, dict[str, int]]]


@dataclass(frozen=True)
class Field:
    """How many samples have a field and how many lack it, and its bytes: in all, at least and at most."""

    present: int
    missing: int
    size: int
    smallest: int
    largest: int


@dataclass(frozen=True)
class ShardInfo:
    """One shard. `size` is its bytes as stored, or 0 for a stream."""

    url: str
    samples: int
    size: int
    indexed: bool
    checksums: bool
    compressed: bool


@dataclass(frozen=True)
class Info:
    """A dataset's samples and bytes as stored, each field by name, and each shard."""

    samples: int
    size: int
    fields: dict[str, Field]
    shards: list[ShardInfo]


@dataclass(frozen=True)
class Listed:
    """A sample's key, its shard, and the bytes in each of its fields."""

    key: str
    shard: str
    fields: dict[str, int]


def _contents(shard: Shard) -> tuple[ShardInfo, _Rows]:
    if indexed := shard.indexed():
        entry = indexed.entry

        def rows() -> _Rows:
            for start in range(0, entry.samples, _ROWS):
                stop = min(start + _ROWS, entry.samples)
                table = indexed.table(start, stop)
                keys, samples = table.keys(start, stop), table.members(start, stop)
                indexed.warn_if_merged(keys, samples)
                for key, members in zip(keys, samples):
                    yield key, {member.field: member.size for member in members}

        flags = bool(entry.flags & CHECKSUMS), bool(entry.flags & COMPRESSED)
        return ShardInfo(shard.name, entry.samples, entry.size, True, *flags), rows()
    layout = tar.layout(shard.storage, shard.url, shard.options)
    sizes: list[dict[str, int]] = [{} for _ in layout.keys]
    for row, field, size in zip(layout.members.sample.tolist(), layout.members.field, layout.members.size.tolist()):
        sizes[row][field] = size
    return ShardInfo(shard.name, len(sizes), layout.size, False, False, layout.compressed), zip(layout.keys, sizes)


def _summary(shard: Shard) -> tuple[ShardInfo, dict[str, tuple[int, int, int, int]]]:
    about, rows = _contents(shard)
    sizes: dict[str, list[int]] = {}
    for _, fields in rows:
        for field, size in fields.items():
            sizes.setdefault(field, []).append(size)
    return about, {field: (len(found), sum(found), min(found), max(found)) for field, found in sizes.items()}


def info(
    urls: Urls,
    *,
    index: IndexChoice = True,
    key: KeyRule | None = None,
    end_marker: bool = True,
    storage_options: Mapping[str, Any] | None = None,
    workers: int | None = None,
    ray: bool = False,
    progress: Report | None = None,
) -> Info:
    """Count a dataset's samples, bytes and fields. The arguments are those of `sl.shards` and `pack`.

    Examples:
        >>> found = sl.tools.info("data")
        >>> found.samples, found.fields["jpg"].missing
        (256, 0)
    """
    with Storage(storage_options) as storage, Runner(workers, ray, progress) as runner:
        shards = find_shards(storage, urls, tar.TarOptions(key=key, end_marker=end_marker), index)
        summaries = runner.map(_summary, shards, "Counting", tied_here(shards))
    abouts = [about for about, _ in summaries]
    samples = sum(about.samples for about in abouts)
    parts: dict[str, list[tuple[int, int, int, int]]] = {}
    for _, found in summaries:
        for name, part in found.items():
            parts.setdefault(name, []).append(part)
    fields = {}
    for name in sorted(parts):
        counts, sizes, least, most = zip(*parts[name])
        fields[name] = Field(sum(counts), samples - sum(counts), sum(sizes), min(least), max(most))
    return Info(samples, sum(about.size for about in abouts), fields, abouts)


def ls(
    urls: Urls,
    *,
    index: IndexChoice = True,
    key: KeyRule | None = None,
    end_marker: bool = True,
    storage_options: Mapping[str, Any] | None = None,
) -> Iterator[Listed]:
    """Each sample in stored order, a shard at a time. The arguments are those of `sl.shards`.

    Examples:
        >>> next(sl.tools.ls("data")).key
        '000000'
    """
    with Storage(storage_options) as storage:
        for shard in find_shards(storage, urls, tar.TarOptions(key=key, end_marker=end_marker), index):
            about, rows = _contents(shard)
            for name, fields in rows:
                yield Listed(name, about.url, fields)


def get(
    name: str,
    urls: Urls,
    *,
    index: IndexChoice = True,
    key: KeyRule | None = None,
    end_marker: bool = True,
    storage_options: Mapping[str, Any] | None = None,
    progress: Report | None = None,
) -> dict[str, Any]:
    """The first sample with the key `name`, as a dict of bytes. Shards without an index are read until it is found.

    Raises:
        DataError: If there is none.

    Examples:
        >>> sl.tools.get("000070", "data")["__url__"]
        'data/train-0001.tar'
    """
    damage = None
    with Storage(storage_options) as storage:
        shards = find_shards(storage, urls, tar.TarOptions(key=key, end_marker=end_marker), index)
        meter = Meter(progress, "Searching", "shards", [1] * len(shards), 0)
        for number, shard in enumerate(shards):
            with closing(_candidates(shard, name)) as samples:
                for sample in samples:
                    if isinstance(sample, DataError):
                        damage = damage or sample
                    elif sample["__key__"] == name:
                        return sample
            meter.update(number, 1.0)
    if damage:
        raise DataError(f"No sound sample has the key {name!r}. It may have been lost here: {damage}")
    raise NotFoundError(f"No sample has the key {name!r}. `shardline ls` lists the keys.")


def _candidates(shard: Shard, name: str) -> Generator[dict[str, Any] | DataError, None, None]:
    indexed = shard.indexed()
    if indexed is None:
        yield from shard.read()
    elif (count := indexed.entry.samples) and name in (keys := indexed.table(0, count).keys(0, count)):
        yield from shard.read(np.array([keys.index(name)]))
