"""A dataset that is not tar shards, as tasks take it."""

from __future__ import annotations

import inspect
import re
import secrets
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from shardline import formats
from shardline.sources.catalog import Catalog, Known
from shardline.sources.errors import DataError, UsageError
from shardline.sources.formats.base import Format
from shardline.sources.formats.files import File
from shardline.sources.formats.mds_index import list_shards
from shardline.sources.shards.background import concurrently
from shardline.sources.storage import Storage, Urls, redact
from shardline.tools.detecting import FormatOptions, format_of, options_for, samples_of
from shardline.tools.jobs.progress import reached
from shardline.tools.shard import IndexChoice

_MOST_TASKS = 256
_SMALLEST_STRETCH, _LARGEST_STRETCH = 4 << 20, 256 << 20

# A worker's latest catalog. On Ray, every task brings a new copy of its dataset.
_latest: dict[str, Catalog] = {}


class Stretch(NamedTuple):
    """A part, or only some of its rows."""

    part: int
    rows: range | None = None


class Source(NamedTuple):
    """What the user named, in a format that is known by now."""

    storage: Storage
    urls: Urls
    name: str
    options: dict[str, Any]
    format: Format
    known: Known | None = None


def find_source(
    storage: Storage, urls: Urls, format: str | None, options: FormatOptions, index: IndexChoice, key: object = None
) -> Source | None:
    """None for tar shards. The arguments are the tools' own."""
    name = format_of(storage, urls, format)
    if name is None:
        if options:
            raise UsageError("Options are for other formats than tar shards. Name one with format= (--format).")
        return None
    kind, options = formats.named(name), options_for(storage, urls, name, options)
    if index is not True and "index" in inspect.signature(kind).parameters:
        options["index"] = index
    elif not isinstance(index, bool):
        raise UsageError(f"This data is read as {name!r}, which has no index folder. Leave out index= (--index).")
    if key is not None:
        raise UsageError(f"key= is for tar shards, and this data is read as {name!r}.")
    if name == "tfrecords" and not options.get("raw"):
        options.setdefault("lists", True)  # Several strings in a feature are no fault.
    return Source(storage, urls, name, options, kind(**options))


class Dataset:
    """An opened source. A catalog need not be picklable, so each worker opens its own."""

    def __init__(self, source: Source) -> None:
        self.source, self._token = source, secrets.token_hex(8)
        self._catalog: Catalog | None = self._open()
        self.facts = self.catalog.describe()

    def _open(self) -> Catalog:
        return self.source.format.open(self.source.storage, self.source.urls, self.source.known)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_catalog": None}

    @property
    def catalog(self) -> Catalog:
        if self._catalog is None:
            catalog = _latest.get(self._token) or self._open()
            if catalog.describe() != self.facts:
                raise UsageError("The files changed while they were read. Run this again once they are complete.")
            _latest.clear()
            self._catalog = _latest[self._token] = catalog
        return self._catalog

    @property
    def tied_here(self) -> bool:
        """Whether some file is a stream that only this process has."""
        return not self.catalog.resumable or any(
            re.match(r"/dev/(?!shm/)|/proc/self/", url) for url in self.catalog.urls
        )

    def close(self) -> None:
        self.catalog.close()

    def file_sizes(self) -> dict[str, int]:
        """The bytes of each file that the parts are named after, or 0 where that is not known."""
        storage, catalog = self.source.storage, self.catalog
        urls = {redact(url): url for url in catalog.urls}
        if self.source.name == "mds":  # Its files are the shards as they are once decompressed.
            shards = list_shards(storage, self.source.urls)[1]
            return {name: shard.forms[-1].bytes for name, (_, shard) in zip(catalog.names, shards)}
        names = dict.fromkeys([*urls] if urls.keys() >= set(catalog.names) else catalog.names)
        sizes = {file.name: file.size for file in getattr(catalog, "files", ()) if isinstance(file, File)}
        asked = [name for name in names if name not in sizes and name in urls and storage.seekable(urls[name])]
        with suppress(OSError):  # a folder
            sizes.update(zip(asked, concurrently(lambda name: storage.stat(urls[name]).size, asked)))
        return {name: sizes.get(name) or 0 for name in names}

    def tasks(self) -> list[list[Stretch]]:
        """All the data, in order. A large part is divided if it can be."""
        catalog, stretches = self.catalog, []
        size = min(max((catalog.nbytes or 0) // _MOST_TASKS, _SMALLEST_STRETCH), _LARGEST_STRETCH)
        for part in range(len(catalog.names)):
            if catalog.counts is None or catalog.block is None:
                stretches.append(Stretch(part))
                continue
            rows, step = range(catalog.counts[part]), max(size // max(catalog.sample_bytes, 256), 1)
            stretches += [Stretch(part, rows[start : start + step]) for start in rows[::step] or [0]]
        cuts = np.linspace(0, len(stretches), min(len(stretches), _MOST_TASKS) + 1).astype(int)
        return [stretches[start:stop] for start, stop in pairwise(cuts.tolist())]

    def samples(self, stretch: Stretch) -> Generator[tuple[Any, Any], None, None]:
        """As `samples_of`. Damage that ends a counted stretch says how many samples it took."""
        counts, seen = self.catalog.counts, 0
        rows = stretch.rows if stretch.rows is not None or counts is None else range(counts[stretch.part])
        with closing(samples_of(self.catalog, stretch.part, rows)) as samples:
            for key, value in samples:
                if key is None and isinstance(value, DataError) and rows and seen < len(rows):
                    value = type(value)(f"{value} (samples not read: {len(rows) - seen:,})")
                seen += 1
                yield key, value


def reporting(task: Sequence[Stretch]) -> Iterator[Stretch]:
    """A task's stretches, with its progress told after each."""
    for done, stretch in enumerate(task, 1):
        yield stretch
        reached(done / len(task))
