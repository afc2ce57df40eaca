"""Read scattered ranges of a file in few round trips, and hold the latest."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from shardline.sources.limits import Limits
from shardline.sources.storage.lazy import Encoded, Range, read_ranges, size_of

_BATCH_BYTES = 32 << 20
_BATCH_RANGES = 64
_LARGE_BYTES = 1 << 20


class Pieces:
    """The pieces of a file that one decoding has fetched: the latest batch, and as much again of those before."""

    def __init__(self, data: Encoded, limits: Limits) -> None:
        self.data, self.size, self.limits = data, size_of(data), limits
        self._held: deque[tuple[int, bytes]] = deque()  # with their offsets, the latest first
        self._reserve: Callable[[int], None] | None = None

    @contextmanager
    def for_header(self, reserve: Callable[[int], None]) -> Iterator[None]:
        """Meanwhile, each fetch first reserves its bytes. Large pieces are then let go, since they are parsed."""
        self._reserve = reserve
        try:
            yield
        finally:
            self._reserve = None
            self._held = deque(held for held in self._held if len(held[1]) < _LARGE_BYTES)

    def read(self, start: int, stop: int, ahead: int = 0) -> bytes:
        """The bytes `[start, stop)`: fewer only where the file ends. If they need a request, it asks `ahead` more."""
        if start >= (stop := min(stop, self.size)):
            return b""
        if self._holder(start, stop) is None:
            self._fetch([(start, stop + ahead)])
        offset, piece = self.holding(start, stop)
        return piece[start - offset : stop - offset]

    def holding(self, start: int, stop: int) -> tuple[int, bytes]:
        """A piece that has the bytes `[start, stop)`, and its offset."""
        return self._holder(start, min(stop, self.size)) or self._fetch([(start, stop)])[0]

    def each(self, ranges: Sequence[Range]) -> Iterator[tuple[int, bytes]]:
        """`holding` for each range. They are fetched a batch at a time, with all of its requests in flight at once."""
        batch: list[Range] = []
        size = 0
        for start, stop in ranges:
            if batch and (size + stop - start > _BATCH_BYTES or len(batch) == _BATCH_RANGES):
                yield from self._fetch(batch)
                batch, size = [], 0
            batch.append((start, stop))
            size += stop - start
        yield from self._fetch(batch)

    def _holder(self, start: int, stop: int) -> tuple[int, bytes] | None:
        for offset, piece in self._held:
            if offset <= start and stop <= offset + len(piece):
                return offset, piece
        return None

    def _fetch(self, ranges: Sequence[Range]) -> list[tuple[int, bytes]]:
        found, missing = [], {}
        for number, (start, stop) in enumerate(ranges):
            stop = min(stop, self.size)
            self.limits.check("member_bytes", stop - start, "A part of a video that is read at once")
            if (held := self._holder(start, stop)) is None:
                offset, piece = self._holder(start, start + 1) or (start, b"")
                held = start, piece[start - offset :]
                missing[number] = start + len(held[1]), stop
            found.append(held)
        if missing:
            self._forget()
            if self._reserve:
                self._reserve(sum(stop - start for start, stop in missing.values()))
            for number, rest in zip(missing, read_ranges(self.data, list(missing.values()))):
                found[number] = found[number][0], found[number][1] + rest
                self._held.appendleft(found[number])
        return found

    def _forget(self) -> None:
        size = sum(len(piece) for _, piece in self._held)
        while size > _BATCH_BYTES or len(self._held) > _BATCH_RANGES:
            size -= len(self._held.pop()[1])
