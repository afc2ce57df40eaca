"""One shard, with what reading it by rows needs."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from shardline.sources import tar
from shardline.sources.catalog import Reading, Run
from shardline.sources.errors import DataError, StaleIndexError
from shardline.sources.hashing import Numbers
from shardline.sources.shards.pages import PageCache, Table
from shardline.sources.shards.sidecar import CHECKSUMS, REINDEX, Entry, Member
from shardline.sources.storage import ByteStream, Storage, redact
from shardline.sources.tar import walker


class Index(NamedTuple):
    """A shard's entry, and the folder that holds its sidecar."""

    folder: str
    entry: Entry


class _Watched:
    """Stands in for a storage during one scan, to learn the shard's size with no request of its own."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self.stream: ByteStream | None = None

    def open(self, *args: Any, **kwargs: Any) -> ByteStream:
        stream = self._storage.open(*args, **kwargs)
        if self.stream is None:
            self.stream = stream
        return stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._storage, name)


@dataclass
class IndexedShard:
    """A shard with a sidecar, against which everything that is read from it is checked."""

    storage: Storage
    url: str
    options: tar.TarOptions
    folder: str
    entry: Entry
    pages: PageCache

    def table(self, start: int, stop: int) -> Table:
        return Table(self.pages, self.folder, self.entry, start, stop)

    def scan(self, start: int = 0, stop: int | None = None, found: list[walker.Member] | None = None) -> Reading:
        """Scan a byte range, provided that the shard has the size that was indexed."""
        watched = _Watched(self.storage)
        reading = tar.scan(
            cast(Storage, watched),
            self.url,
            self.options,
            start,
            stop,
            count=self.entry.samples,
            found=found,
        )
        return Reading(self._sized(reading, watched), reading.close)

    def _sized(self, reading: Reading, watched: _Watched) -> Iterator[Run]:
        def check() -> None:
            size = None if watched.stream is None else watched.stream.size
            if size is not None and size != self.entry.size:
                raise self.stale(f"it has {size:,} bytes, not {self.entry.size:,}")

        try:
            for run in reading:
                check()
                yield run
        except DataError:
            check()
            raise
        check()

    def warn_if_merged(self, keys: list[str], members: list[list[Member]]) -> None:
        """Give the warning about dots that reading these samples whole would give."""
        name, alone = redact(self.url), self.entry.samples == 1
        for key, sample in zip(keys, members):
            self.options.warn_if_merged(name, key, [member.field for member in sample], alone)

    def stale(self, cause: str) -> StaleIndexError:
        rule = " With key=, the index must be built with the same function." if self.options.key else ""
        return StaleIndexError(f"{redact(self.url)} no longer fits its index: {cause}.{rule} {REINDEX}")

    def verified(self, table: Table, rows: Numbers, run: Run) -> Run:
        """`run`, which holds `rows`, with an error in place of each sample whose content has changed."""
        if not self.entry.flags & CHECKSUMS:
            return run
        first = int(rows[0])
        members = table.members(first, int(rows[-1]) + 1)
        values, damaged = list(run.values), run.damaged
        for at, (row, sample) in enumerate(zip(rows.tolist(), run.values)):
            for field, offset, _, crc in () if isinstance(sample, DataError) else members[row - first]:
                if isinstance(sample.get(field), bytes) and zlib.crc32(sample[field]) != crc:
                    damaged = True
                    values[at] = DataError(
                        f"{redact(self.url)}, key {run.keys[at]!r}: the field {field!r} at byte {offset:,} "
                        "does not match its checksum in the index. Restore the shard, or skip damage with "
                        "on_error=."
                    )
                    break
        return run._replace(values=values, damaged=damaged)


def choose(run: Run, row: int, rows: Numbers) -> tuple[Numbers, Run]:
    """Those of the ascending `rows` that lie in `run`, which begins at `row`, and the run of just them."""
    size = len(run.values)
    rows = rows[rows.searchsorted(row) : rows.searchsorted(row + size)]
    if len(rows) == size:
        return rows, run._replace(cursors=())
    places = (rows - row).tolist()
    values = [run.values[at] for at in places]
    damaged = run.damaged and any(isinstance(value, DataError) for value in values)
    return rows, Run(values, [run.keys[at] for at in places], run.nbytes * len(rows) // size, (), damaged)
