"""Reads many byte ranges of a file in few requests."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shardline.sources.catalog import LOCAL_GAP, REMOTE_GAP
from shardline.sources.errors import DataError
from shardline.sources.formats.files import File
from shardline.sources.hashing import Numbers
from shardline.sources.storage import ByteStream, Storage

_PIECE_BYTES, _LEAST_OPEN, _MOST_OPEN = 2 << 20, 4, 32


class Piece(NamedTuple):
    """The file's bytes from `offset` on, and where in them some ranges lie. `first` is the number of the first."""

    data: bytes
    offset: int
    starts: Numbers
    stops: Numbers
    first: int


class Spans:
    """The pieces that hold some ranges, whose starts and stops both ascend. Remote ones begin to arrive at once."""

    def __init__(self, storage: Storage, file: File, starts: Numbers, stops: Numbers) -> None:
        self._storage, self._file, self._starts, self._stops = storage, file, starts, stops
        self._is_local = storage.is_local(file.url)
        breaks = starts[1:] - stops[:-1] > (LOCAL_GAP if self._is_local else REMOTE_GAP)
        breaks |= np.diff((starts - starts[:1]) // _PIECE_BYTES) > 0
        self._waiting = deque(pairwise([0, *(np.flatnonzero(breaks) + 1).tolist(), len(starts)] if len(starts) else []))
        self._open: deque[tuple[int, int, ByteStream]] = deque()
        self._open_more()

    def _open_more(self) -> None:
        # A block often lies in two pieces. If the second waited for room, it would come a round trip late.
        least, most = (1, 1) if self._is_local else (_LEAST_OPEN, _MOST_OPEN)
        while self._waiting and (len(self._open) < least or (len(self._open) < most and self._storage.has_room())):
            first, beyond = self._waiting.popleft()
            start, stop = int(self._starts[first]), int(self._stops[beyond - 1])
            self._open.append((first, beyond, self._storage.open(self._file.url, start, stop)))

    def __iter__(self) -> Iterator[Piece]:
        while self._open:
            first, beyond, stream = self._open.popleft()
            starts, stops = self._starts[first:beyond], self._stops[first:beyond]
            start, size = int(starts[0]), int(stops[-1] - starts[0])
            with stream:
                self._open_more()
                data = _read(stream, start, size)
                self._file.check_size(stream.size)
            if len(data) < size:
                raise DataError(
                    f"{self._file.name} ends at byte {start + len(data):,}, within a sample that reaches byte "
                    f"{start + size:,}. It is cut short: copy it again."
                )
            yield Piece(data, start, starts - start, stops - start, first)

    def close(self) -> None:
        """Release the requests that are under way."""
        self._waiting.clear()
        while self._open:
            self._open.popleft()[2].close()


def _read(stream: ByteStream, start: int, size: int) -> bytes:
    """All of a stream. A local file is read without the copy that a stream makes, which then words any failure."""
    if (descriptor := stream.descriptor) is not None:
        with suppress(OSError):
            if len(data := os.pread(descriptor, size, start)) == size:
                return data
    return stream.readall()
