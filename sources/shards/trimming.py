"""With `fields=`, leave large unwanted members of a remote shard on the server."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from shardline.sources.catalog import Reading, Run
from shardline.sources.errors import DataError
from shardline.sources.shards.pages import Table
from shardline.sources.shards.shard import IndexedShard
from shardline.sources.shards.sidecar import INDIRECT, Member
from shardline.sources.storage import redact

ROWS = 16  # are put together at a time
HOLE = 64 << 10  # a member of this size is worth another request


def applies(shard: IndexedShard) -> bool:
    """Whether the shard's samples are large enough to hold such members. A local scan seeks by itself."""
    entry = shard.entry
    return (
        shard.options.fields is not None
        and not entry.flags & INDIRECT
        and entry.size >= entry.samples * (HOLE // 4)
        and not shard.storage.is_local(shard.url)
    )


def scan(shard: IndexedShard, table: Table, start: int, stop: int) -> Reading:
    """Like a scan of the rows [start, stop), from the byte ranges between the unwanted members."""
    wanted = shard.options.fields or frozenset()
    members = table.members(start, stop)
    ranges, begin, end = [], table.offset(start), table.offset(start)
    for row, sample in enumerate(members, start):
        end = table.offset(row)
        for member in sample:
            header, end = end, member.offset + -(-member.size // 512) * 512
            if member.field not in wanted and member.size >= HOLE:
                ranges.append((begin, header))
                begin = end
    if not ranges:
        return shard.scan(begin, table.offset(stop))
    ranges = [(first, last) for first, last in [*ranges, (begin, end)] if first < last]
    if not ranges:  # with nothing read, nothing would show that the shard still fits its index
        return shard.scan(table.offset(start), table.offset(stop))
    keys = table.keys(start, stop)
    shard.warn_if_merged(keys, members)
    quiet = replace(shard, options=replace(shard.options, dots=None))  # a piece lacks some of a sample's fields
    pieces = [quiet.scan(first, last) for first, last in ranges]
    kept = [[member for member in sample if member.field in wanted] for sample in members]
    cursors = [table.offset(row + 1) for row in range(start, stop)]
    return Reading(_assembled(redact(shard.url), pieces, keys, kept, cursors), *(p.close for p in pieces))


def _assembled(
    url: str, pieces: list[Reading], keys: list[str], members: list[list[Member]], cursors: list[int]
) -> Iterator[Run]:
    """One run of whole samples, or none if anything is amiss: the caller then reads every byte."""
    samples: list[dict[str, Any]] = [{"__key__": key, "__url__": url} for key in keys]
    at = 0
    for part in (value for piece in pieces for run in piece for value in run.values):
        if isinstance(part, DataError) or part["__key__"] not in keys[at:]:
            return
        at = keys.index(part["__key__"], at)
        samples[at].update(part)
    for sample, expected in zip(samples, members):
        if len(sample) != len(expected) + 2 or any(len(sample.get(m.field, ())) != m.size for m in expected):
            return
    yield Run(samples, keys, sum(member.size for sample in members for member in sample), cursors)
