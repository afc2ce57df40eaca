"""See what a dataset holds. Indexed shards are not read, and of other tars only the headers are."""

from __future__ import annotations

from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from shardline.sources import compression, tar
from shardline.sources.errors import DataError, NotFoundError, UsageError
from shardline.sources.shards.sidecar import CHECKSUMS, COMPRESSED, PAGE
from shardline.sources.storage import Storage, Urls
from shardline.sources.tar.options import KeyRule
from shardline.tools.dataset import Dataset, Source, Stretch, find_source, reporting
from shardline.tools.detecting import FormatOptions
from shardline.tools.jobs.progress import Meter, Report
from shardline.tools.jobs.runner import Runner
from shardline.tools.shard import IndexChoice, Shard, find_shards, tied_here
from shardline.tools.values import fields_of, size_of

_ROWS = 256 * PAGE  # of an index at a time

_Rows = Iterator[tuple[str, dict[str, int]]]
_Tally = dict[str, tuple[int, int, int, int]]  # for each field: its count, and its bytes in all, at least and at most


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
    """One shard, or one file of another format. `size` is its bytes as stored, or 0 for a stream."""

    url: str
    samples: int
    size: int
    indexed: bool
    checksums: bool
    compressed: bool


@dataclass(frozen=True)
class Info:
    """A dataset's samples and bytes as stored, each field by name, and each shard. `format` is None for tar."""

    samples: int
    size: int
    fields: dict[str, Field]
    shards: list[ShardInfo]
    format: str | None = None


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


def _summary(shard: Shard) -> tuple[ShardInfo, _Tally]:
    about, rows = _contents(shard)
    return about, _tally(rows)


def _tally(rows: _Rows) -> _Tally:
    sizes: dict[str, list[int]] = {}
    for _, fields in rows:
        for field, size in fields.items():
            sizes.setdefault(field, []).append(size)
    return {field: (len(found), sum(found), min(found), max(found)) for field, found in sizes.items()}


def _fields(samples: int, tallies: Iterable[_Tally]) -> dict[str, Field]:
    parts: dict[str, list[tuple[int, int, int, int]]] = {}
    for found in tallies:
        for name, part in found.items():
            parts.setdefault(name, []).append(part)
    fields = {}
    for name in sorted(parts):
        counts, sizes, least, most = zip(*parts[name])
        fields[name] = Field(sum(counts), samples - sum(counts), sum(sizes), min(least), max(most))
    return fields


def _rows(dataset: Dataset, stretch: Stretch) -> _Rows:
    with closing(dataset.samples(stretch)) as samples:
        for key, value in samples:
            if isinstance(value, DataError):
                raise value
            yield str(key), {name: size_of(each) for name, each in fields_of(value).items()}


def _source_summary(dataset: Dataset, task: Sequence[Stretch]) -> tuple[Counter[str], list[_Tally]]:
    """The samples in each file, and their fields."""
    counts, tallies = Counter[str](), []
    for stretch in reporting(task):
        rows = _rows(dataset, stretch)
        while some := list(islice(rows, _ROWS)):
            counts[dataset.catalog.names[stretch.part]] += len(some)
            tallies.append(_tally(iter(some)))
    return counts, tallies


def _source_info(source: Source, runner: Runner, fields: bool) -> Info:
    with closing(Dataset(source)) as dataset:
        catalog, counts, tallies = dataset.catalog, Counter[str](), []
        if fields or catalog.counts is None:
            for found, more in runner.map(
                partial(_source_summary, dataset), dataset.tasks(), "Counting", dataset.tied_here
            ):
                counts += found
                tallies += more
        else:
            for name, count in zip(catalog.names, catalog.counts.tolist()):
                counts[name] += count
        sizes = dataset.file_sizes()
    counted, checked = catalog.counts is not None, source.name == "tfrecords"
    abouts = [
        ShardInfo(name, counts[name], size, counted, checked, compression.from_suffix(name) is not None)
        for name, size in sizes.items()
    ]
    samples = counts.total()
    size = sum(sizes.values()) if all(sizes.values()) else catalog.nbytes or sum(sizes.values())
    return Info(samples, size, _fields(samples, tallies if fields else ()), abouts, source.name)


def info(
    urls: Urls,
    *,
    fields: bool = True,
    format: str | None = None,
    format_options: FormatOptions = None,
    index: IndexChoice = True,
    key: KeyRule | None = None,
    end_marker: bool = True,
    storage_options: Mapping[str, Any] | None = None,
    workers: int | None = None,
    ray: bool = False,
    progress: Report | None = None,
) -> Info:
    """Count a dataset's samples, bytes and fields. The arguments not listed here are those of `sl.shards` and `pack`.

    Args:
        fields: False leaves them out. Data of another format than tar is then not read, if its counts are known.
        format: "shards", or the name of another source, such as "parquet". By default the files tell.
        format_options: That source's own options, such as `{"length": 1024}`.

    Examples:
        >>> found = sl.tools.info("data")
        >>> found.samples, found.fields["jpg"].missing
        (256, 0)
    """
    urls = list(urls) if isinstance(urls, Iterator) else urls
    with Storage(storage_options) as storage, Runner(workers, ray, progress) as runner:
        if source := find_source(storage, urls, format, format_options, index, key):
            return _source_info(source, runner, fields)
        shards = find_shards(storage, urls, tar.TarOptions(key=key, end_marker=end_marker), index)
        summaries = runner.map(_summary, shards, "Counting", tied_here(shards))
    abouts = [about for about, _ in summaries]
    samples = sum(about.samples for about in abouts)
    tallies = [tally for _, tally in summaries if fields]
    return Info(samples, sum(about.size for about in abouts), _fields(samples, tallies), abouts)


def ls(
    urls: Urls,
    *,
    format: str | None = None,
    format_options: FormatOptions = None,
    index: IndexChoice = True,
    key: KeyRule | None = None,
    end_marker: bool = True,
    storage_options: Mapping[str, Any] | None = None,
) -> Iterator[Listed]:
    """Each sample in stored order, a shard at a time. The arguments are those of `info`.

    Examples:
        >>> next(sl.tools.ls("data")).key
        '000000'
    """
    urls = list(urls) if isinstance(urls, Iterator) else urls
    with Storage(storage_options) as storage:
        if source := find_source(storage, urls, format, format_options, index, key):
            with closing(Dataset(source)) as dataset:
                for part, file in enumerate(dataset.catalog.names):
                    yield from (Listed(name, file, fields) for name, fields in _rows(dataset, Stretch(part)))
            return
        for shard in find_shards(storage, urls, tar.TarOptions(key=key, end_marker=end_marker), index):
            about, rows = _contents(shard)
            for name, fields in rows:
                yield Listed(name, about.url, fields)


def get(
    name: str,
    urls: Urls,
    *,
    format: str | None = None,
    format_options: FormatOptions = None,
    index: IndexChoice = True,
    key: KeyRule | None = None,
    end_marker: bool = True,
    storage_options: Mapping[str, Any] | None = None,
    progress: Report | None = None,
) -> dict[str, Any]:
    """The first sample with the key `name`, as a dict of bytes. Shards without an index are read until it is found.

    Of another format, the fields are as its source gives them. A sample that is no dict is the field "value".

    Raises:
        DataError: If there is none.

    Examples:
        >>> sl.tools.get("000070", "data")["__url__"]
        'data/train-0001.tar'
    """
    damage = None
    urls = list(urls) if isinstance(urls, Iterator) else urls
    with Storage(storage_options) as storage, ExitStack() as stack:
        if source := find_source(storage, urls, format, format_options, index, key):
            dataset = stack.enter_context(closing(Dataset(source)))
            searches = [_source_candidates(dataset, part, name) for part in range(len(dataset.catalog.names))]
        else:
            shards = find_shards(storage, urls, tar.TarOptions(key=key, end_marker=end_marker), index)
            searches = [_candidates(shard, name) for shard in shards]
        meter = Meter(progress, "Searching", "shards", [1] * len(searches), 0)
        for number, search in enumerate(searches):
            with closing(search) as samples:
                for sample in samples:
                    if isinstance(sample, DataError):
                        damage = damage or sample
                    elif sample["__key__"] == name:
                        return sample
            meter.update(number, 1.0)
    if damage:
        raise DataError(f"No sound sample has the key {name!r}. It may have been lost here: {damage}")
    raise NotFoundError(f"No sample has the key {name!r}. `shardline ls` lists the keys.")


def _source_candidates(dataset: Dataset, part: int, name: str) -> Generator[dict[str, Any] | DataError, None, None]:
    catalog, rows = dataset.catalog, None
    if catalog.counts is not None:
        with suppress(UsageError):  # Its keys are not known without reading it.
            keys = list(map(str, catalog.keys(part, np.arange(catalog.counts[part]))))
            rows = range(row := keys.index(name), row + 1) if name in keys else range(0)
    with closing(dataset.samples(Stretch(part, rows))) as samples:
        for key, value in samples:
            if isinstance(value, DataError):
                yield value
            elif str(key) == name:
                yield {"__key__": name, "__url__": catalog.names[part], **fields_of(value)}


def _candidates(shard: Shard, name: str) -> Generator[dict[str, Any] | DataError, None, None]:
    indexed = shard.indexed()
    if indexed is None:
        yield from shard.read()
    elif (count := indexed.entry.samples) and name in (keys := indexed.table(0, count).keys(0, count)):
        yield from shard.read(np.array([keys.index(name)]))
