"""Find unsorted packing in a big shard before its first half sample is released."""

from __future__ import annotations

from contextlib import closing
from dataclasses import replace

from shardline.sources.errors import DataError
from shardline.sources.tar import _scan
from shardline.sources.tar.archive import BLOCK, NO_END, Archive
from shardline.sources.tar.grouping import Keys, Shape, unsorted
from shardline.sources.tar.options import TarOptions
from shardline.sources.tar.walker import Batch, Boundary, Member, Walker

_TAIL_BYTES = 1 << 19
# Formats that stand in for each other: a shard of lone photos in two of them is no sign of trouble.
_ALTERNATIVES = {
    **dict.fromkeys(["jpg", "jpeg", "png", "webp", "gif", "bmp", "tif", "tiff", "avif"], "jpg"),
    **dict.fromkeys(["wav", "flac", "mp3", "ogg", "opus", "m4a"], "wav"),
    **dict.fromkeys(["mp4", "webm", "mkv", "avi", "mov"], "mp4"),
}


def look_ahead(archive: Archive, options: TarOptions, shapes: list[Shape]) -> DataError | None:
    """Given the shapes of a shard's first samples, return the error that the rest would reveal.

    Lone members of different kinds, there or at the shard's end, are the sign. Only then are all the
    headers read, to find a key that comes back.
    """
    lone = [shape[0] for shape in shapes if len(shape) == 1]
    if 4 * len(lone) < 3 * len(shapes) or not archive.storage.seekable(archive.url):
        return None
    kinds = {_ALTERNATIVES.get(field, field) for field in lone}
    if len(kinds) == 1 and archive.ranged:
        kinds |= {_ALTERNATIVES.get(field, field) for field in _last_fields(archive, options)}
    return _first_repeat(archive, options) if len(kinds) > 1 else None


def _last_fields(archive: Archive, options: TarOptions) -> set[str]:
    size = archive.size or archive.storage.stat(archive.url).size or 0
    start = max(size - _TAIL_BYTES, 0) // BLOCK * BLOCK
    tail = archive.storage.read(archive.url, start, size)
    at = _scan.find_header(tail, 0)
    if at < 0:
        return set()
    (found, *_), _ = _scan.walk(
        memoryview(tail)[at:], 0, NO_END, len(tail), NO_END, NO_END, False, None, options.rule, b""
    )
    return {member[1] for member in found[1:] or found}  # the first may have lost its long name


def _first_repeat(archive: Archive, options: TarOptions) -> DataError | None:
    seen = Keys(bounded=True)
    members: list[Member] = []
    with closing(Archive(archive.storage, archive.url)) as again:
        for event in Walker(again, replace(options, fields=frozenset()), "nothing", options.rule):
            members += event.members if isinstance(event, Batch) else []
            end = event.offset if isinstance(event, Boundary) else None
            _, keys, _, shapes, used = _scan.group(members, "", end)
            first = 0
            for key, shape in zip(keys, shapes):
                before = seen.add(key, shape)
                if before and set(before).isdisjoint(shape):
                    return unsorted(archive.name, members[first][3], key, before, shape)
                first += len(shape)
            del members[:used]
            del members[options.limits.members_per_sample :]
    return None
