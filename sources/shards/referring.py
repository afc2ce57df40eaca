"""With `lazy=`, give a reference in place of a member, and leave its bytes where they are.

The shard is scanned as ever, but for the content of those members. So every header is still read and held against the
index, and an offset that has gone stale cannot lead to another sample's bytes.
"""

from __future__ import annotations

import tarfile
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

from shardline.sources import compression
from shardline.sources.catalog import Reading, Run
from shardline.sources.errors import UsageError
from shardline.sources.shards import trimming
from shardline.sources.shards.pages import Table
from shardline.sources.shards.shard import Index, IndexedShard
from shardline.sources.shards.sidecar import CHECKSUMS, COMPRESSED, INDIRECT, Member
from shardline.sources.storage import ByteStream, Storage, basename, redact
from shardline.sources.storage.lazy import Extent, refer
from shardline.sources.storage.urls import is_command
from shardline.sources.tar import walker
from shardline.sources.tar.archive import BLOCK, padded

_ZEROS = memoryview(bytes(64 << 10))


def check_shard(url: str, index: Index | None) -> None:
    """Refuse a shard whose members cannot be read by range."""
    if is_command(url):
        why = "a pipe cannot be read by range. Pass the shard's URL, and index it (shardline index URLS)"
    elif index.entry.flags & COMPRESSED if index else compression.from_suffix(basename(url)):
        why = (
            "it is compressed, so a member can be reached only by reading all before it. Store the shards as plain "
            ".tar (shardline reshard)"
        )
    elif index is None:
        why = "no index tells where they lie. Build one (shardline index URLS), and do not pass index=False"
    else:
        return
    raise UsageError(f"The fields of {redact(url)} cannot be lazy: {why}, or leave lazy= out.")


def scan(shard: IndexedShard, table: Table, start: int, stop: int) -> Reading:
    """Like a scan of the rows [start, stop), with a `LazyFile` for each lazy member."""
    options, members = shard.options, table.members(start, stop)
    wanted = [[m for m in sample if options.fields is None or m.field in options.fields] for sample in members]
    loaded = [member for sample in wanted for member in sample if member.field not in options.lazy]
    holes = {member for sample in wanted for member in sample if member.field in options.lazy}
    if shard.entry.flags & INDIRECT:
        for member in holes:
            _check_plain(shard, member)
    else:
        holes |= {member for sample in members for member in sample if member.size >= trimming.HOLE}
    storage, shared = shard.storage, {member.offset for member in loaded}  # A link shares its target's bytes.
    if not storage.is_direct(shard.url):  # A local scan seeks by itself.
        gaps = sorted({(m.offset, m.offset + padded(m.size)) for m in holes if m.size and m.offset not in shared})
        storage = cast(Storage, _WithHoles(storage, gaps))
    found: list[walker.Member] = []
    eager = replace(shard, storage=storage, options=replace(options, fields=frozenset(m.field for m in loaded)))
    reading = eager.scan(table.offset(start), table.offset(stop), found)
    return Reading(_referred(shard, reading, found, deque(zip(table.keys(start, stop), members))), reading.close)


def _check_plain(shard: IndexedShard, member: Member) -> None:
    """The index tells only that some member is a link or sparse. The header before this one's bytes tells which."""
    with shard.storage.open(shard.url, member.offset - BLOCK, member.offset, needs_ranges=True) as stream:
        block = stream.readall()
    with suppress(tarfile.HeaderError):
        header = tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
        # A size of 8 GB or more may be written elsewhere.
        fits = header.size == member.size or (member.size >= 8 << 30 and not header.size)
        if header.type != tarfile.GNUTYPE_SPARSE and "GNUSparseFile" not in header.name and fits:
            return
    raise UsageError(
        f"{redact(shard.url)}: the field {member.field!r} at byte {member.offset:,} cannot be lazy: it is sparse, so "
        "its bytes do not lie in one piece, or the index is out of date. Pack the files without tar --sparse, index "
        "them again, or leave lazy= out."
    )


def _referred(
    shard: IndexedShard, reading: Reading, found: list[walker.Member], indexed: deque[tuple[str, list[Member]]]
) -> Iterator[Run]:
    """The runs with their references. From the first that is damaged or has other keys on, the caller drops them."""
    options, flags, is_sound, scanned = shard.options, shard.entry.flags, True, iter(found)
    for run in reading:
        rows = [indexed.popleft() for _ in run.keys if indexed]
        is_sound = is_sound and not run.damaged and [key for key, _ in rows] == list(run.keys)
        for sample, (key, members) in zip(run.values, rows) if is_sound else ():
            for member in members:
                own_key, field, _, _, offset, size = next(scanned, ("", "", None, 0, 0, 0))
                is_link = flags & INDIRECT and not size
                if (own_key, field) != (key, member.field) or not (is_link or (offset, size) == member[1:3]):
                    raise shard.stale(f"the field {member.field!r} of {key!r} is not at byte {member.offset:,}")
                if field in sample:
                    sample[field] = sample.pop(field)  # The fields keep the order of the members.
                elif options.fields is None or field in options.fields:
                    crc = member.crc if flags & CHECKSUMS else None
                    extent = Extent(shard.url, member.offset, member.size, f"{key}.{field}", crc)
                    sample[field] = refer(shard.storage, extent, shard.storage.seen(shard.url))
            if len(sample) != 2 + sum(options.fields is None or m.field in options.fields for m in members):
                raise shard.stale(f"the sample {key!r} has other fields")
        yield run


class _WithHoles:
    """Stands in for a storage during one scan. Its first stream does not fetch the `holes`."""

    def __init__(self, storage: Storage, holes: list[tuple[int, int]]) -> None:
        self._storage, self._holes = storage, holes

    def open(self, url: str, start: int = 0, stop: int | None = None) -> ByteStream:
        holes, self._holes = self._holes, []
        if not holes or stop is None:
            return self._storage.open(url, start, stop, needs_ranges=True)
        edges = [start, *(edge for hole in holes if start < hole[0] and hole[1] <= stop for edge in hole), stop]
        ranges = [(first, last) for first, last in zip(edges[::2], edges[1::2]) if first < last]
        return _Patched([(a, b, self._storage.open(url, a, b, needs_ranges=True)) for a, b in ranges], start, stop)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._storage, name)


class _Patched(ByteStream):
    """The bytes `[start, stop)`: those of some streams, each with its range, and zeros between them."""

    def __init__(self, parts: list[tuple[int, int, ByteStream]], start: int, stop: int) -> None:
        self._parts, self._position, self._stop = deque(parts), start, stop

    def piece(self) -> memoryview:
        self.skip(0)
        first, _, stream = self._parts[0] if self._parts else (self._stop, 0, None)
        if stream is None or self._position < first:
            piece = _ZEROS[: max(first - self._position, 0)]
        else:
            piece, self.size = stream.piece(), stream.size
        self._position += len(piece)
        return piece

    def skip(self, n: int) -> None:
        before, self._position = self._position, self._position + n
        while self._parts and self._parts[0][1] <= self._position:
            self._parts.popleft()[2].close()
        if self._parts and (passed := self._position - max(before, self._parts[0][0])) > 0:
            self._parts[0][2].skip(passed)

    def close(self) -> None:
        for _, _, stream in list(self._parts):
            stream.close()
        super().close()
