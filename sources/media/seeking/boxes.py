"""Read the boxes of an MP4 or MOV file, and refuse those that do not hold what they claim."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardline.sources.errors import DataError
from shardline.sources.hashing import Numbers
from shardline.sources.media.containers import MP4_BOXES, Box, boxes
from shardline.sources.media.ffmpeg import check_whole
from shardline.sources.media.seeking.index import NoIndex
from shardline.sources.media.seeking.pieces import Pieces

MOST_IMPLIED = 1 << 22  # packets that a table may claim without a row for each: 38 hours at 30 a second


def damaged(name: bytes, what: str) -> DataError:
    """The error for a box that cannot be right."""
    return DataError(f"The video's index is damaged: its {name.decode('latin-1')} box {what}. Copy the file again.")


def top_box(file: Pieces, at: int, ahead: int = 0) -> Box | None:
    """The box at an offset of the file, if there is one."""
    found = next(boxes(file.read(at, at + 16, ahead), 0, file.size - at), None)
    if found is None:
        return None
    box = Box(found.name, at + found.start, at + found.stop)
    if box.name in MP4_BOXES:  # Any bytes can pass for a box's size and name, so only a name that we know is believed.
        check_whole("video", file.size, box.stop + (8 if box.name == b"moof" else 0))
    return box if box.start <= box.stop <= file.size else None


class Contents:
    """The bytes inside a box, which are fields or more boxes."""

    def __init__(self, name: bytes, data: bytes) -> None:
        self.name, self.data = name, data
        self._inside: list[Contents] | None = None

    def children(self, skip: int = 0) -> Iterator[Contents]:
        """The boxes that follow the first `skip` bytes."""
        return map(self._child, boxes(self.data, skip, len(self.data)))

    def all(self, *path: bytes) -> list[Contents]:
        """The boxes at the end of a path of names."""
        if self._inside is None:
            self._inside = list(self.children())
        found = [child for child in self._inside if child.name == path[0]]
        return found if len(path) == 1 else [box for child in found for box in child.all(*path[1:])]

    def get(self, *path: bytes) -> Contents | None:
        """The box at the end of a path of names, of which there must not be two."""
        found = self.all(*path)
        if len(found) > 1:
            raise NoIndex(f"it has several {path[-1].decode()} boxes in one place")
        return found[0] if found else None

    def one(self, *path: bytes) -> Contents:
        """`get`, for a box that must be there."""
        if (found := self.get(*path)) is None:
            raise NoIndex(f"it has no {path[-1].decode()} box")
        return found

    def _child(self, box: Box) -> Contents:
        if not box.start <= box.stop <= len(self.data):
            raise NoIndex(f"its {box.name.decode('latin-1')} box reaches past the one around it")
        return Contents(box.name, self.data[box.start : box.stop])

    def fields(self, layout: str, at: int = 0) -> tuple[Any, ...]:
        """Big-endian numbers, in the letters of `struct`."""
        try:
            return struct.unpack_from(">" + layout, self.data, at)
        except struct.error:
            raise damaged(self.name, "is too short") from None

    def by_version(self, short: str, long: str) -> tuple[Any, ...]:
        """The fields after the version and the flags. Version 1 has the `long` ones."""
        return self.fields(long if self.fields("B")[0] == 1 else short, 4)

    def rows(self, at: int, count: int, columns: int, kind: str = ">u4") -> Numbers:
        """A table of numbers, as an array of shape (columns, count)."""
        if at + count * columns * np.dtype(kind).itemsize > len(self.data):
            raise damaged(self.name, f"claims {count:,} entries in {len(self.data):,} bytes")
        return np.frombuffer(self.data, kind, count * columns, at).astype(np.int64).reshape(count, columns).T

    def table(self, columns: int, kind: str = ">u4") -> Numbers:
        """`rows`, where their count follows the version and the flags."""
        return self.rows(8, self.fields("I", 4)[0], columns, kind)

    def __bytes__(self) -> bytes:
        return struct.pack(">I4s", 8 + len(self.data), self.name) + self.data


def check_places(name: bytes, offsets: Numbers, sizes: Numbers, file_size: int) -> None:
    """Refuse packets that are not in the file."""
    if len(sizes):
        if offsets.min() < 0 or offsets.max() > 1 << 60:
            raise damaged(name, "points outside the file")
        check_whole("video", file_size, int((offsets + sizes).max()))
        if not sizes.all():
            raise NoIndex("it has empty packets")
