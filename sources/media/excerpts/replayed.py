"""A lazy file for FFmpeg's demuxer. What it reads on opening can be kept, so that the next opening costs no request."""

from __future__ import annotations

import io
from bisect import bisect_right, insort
from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple

from shardline.sources.storage.lazy import Encoded, Range, read_range, read_ranges, size_of

_MOST_AHEAD, _MOST_HELD, _AT_ONCE = 1 << 20, 32 << 20, 64
_offset = itemgetter(0)


class Fetched(NamedTuple):
    """Pieces of a file, with their offsets, in order."""

    pieces: tuple[tuple[int, bytes], ...] = ()
    nbytes: int = 0


class Replayed:
    """After a jump it fetches `ahead` bytes, and then twice as many each time that reading goes straight on."""

    def __init__(self, data: Encoded, ahead: int, earlier: Fetched) -> None:
        self._data, self._least, self._earlier, self.size = data, ahead, earlier, size_of(data)
        self._pieces = [(0, data)] if isinstance(data, bytes) else list(earlier.pieces)
        self._at, self._end, self._ahead, self._held = 0, -1, ahead, 0

    def fetched(self) -> Fetched:
        """All that it holds."""
        return Fetched(tuple(self._pieces), sum(len(piece) + 128 for _, piece in self._pieces))

    def prefetch(self, ranges: Sequence[Range]) -> None:
        """Fetch these, many at once."""
        for first in range(0, len(ranges), _AT_ONCE):
            batch = ranges[first : first + _AT_ONCE]
            for (start, _), piece in zip(batch, read_ranges(self._data, batch)):
                insort(self._pieces, (start, piece), key=_offset)

    def read(self, size: int, /) -> bytes:
        if self._at >= self.size:
            return b""
        number = bisect_right(self._pieces, self._at, key=_offset)
        start, piece = self._pieces[number - 1] if number else (0, b"")
        if self._at >= start + len(piece):
            start, piece = self._at, self._fetch(self._pieces[number][0] if number < len(self._pieces) else self.size)
        self._at += len(piece := piece[self._at - start : self._at - start + size])
        return piece

    def seek(self, offset: int, whence: int = 0, /) -> int:
        if (at := offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._at, io.SEEK_END: self.size}[whence]) < 0:
            raise ValueError("A file has no bytes before its start.")
        self._at = at
        return at

    def tell(self) -> int:
        return self._at

    def _fetch(self, bound: int) -> bytes:
        self._ahead = min(2 * self._ahead, _MOST_AHEAD) if self._at == self._end else self._least
        self._end = min(self._at + self._ahead, bound)
        if self._held > _MOST_HELD:
            self._pieces, self._held = list(self._earlier.pieces), 0
        insort(self._pieces, (self._at, piece := read_range(self._data, self._at, self._end)), key=_offset)
        self._held += len(piece)
        return piece
