"""A file's content as a series of byte strings, for the formats that are scanned."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from shardline.sources.catalog import Reading, Run
from shardline.sources.codecs.charset import SNIFF_BYTES
from shardline.sources.compression import Decompressed
from shardline.sources.formats.base import FileCatalog
from shardline.sources.formats.files import File
from shardline.sources.limits import Limits
from shardline.sources.storage import Storage

# Small enough for a run's objects to be still in the processor's cache when they are used.
CHUNK_BYTES = 1 << 17
_OVERSHOOT = 1 << 14


class ScannedCatalog(FileCatalog):
    """A catalog of files whose samples are found by reading them in order.

    Attributes:
        lead: How many bytes before a sample `parse_range` needs, to see that one begins there.
    """

    sharing_remedy = "index the files if they are not compressed (shardline index URLS), split them into more,"
    lead = 0

    def __init__(self, storage: Storage, files: Sequence[File], facts: dict[str, Any]) -> None:
        super().__init__(storage, files, facts)
        self.sizes = [file.size or 0 for file in files]
        self.resumable = all(storage.seekable(file.url) for file in files)

    def progress(self, part: int, cursor: int) -> float:
        file = self.files[part]
        return (
            max(cursor - file.first_key, 0) / file.size if file.plain and file.size else super().progress(part, cursor)
        )

    def framing(self) -> dict[str, Any]:
        """The format, and the options that decide where its samples lie. An index holds only for these."""
        return {name: self.facts[name] for name in ("format", "prefix") if name in self.facts}

    def scan_file(self, number: int) -> Reading:
        """A `scan` of a whole file, however it is divided into parts."""
        return self.scan(number, 0)

    def prepare(self, number: int) -> None:
        """Fetch what `parse_range` will need of a file besides its `data`. It only saves time."""

    def parse_range(self, number: int, data: bytes, offset: int, start: int) -> Iterator[Run]:
        """The samples from `start` on in `data`, which lies at `offset` in a plain file and ends where a sample does.

        Raises:
            DataError: If the bytes are not whole samples.
        """
        raise NotImplementedError


class Content:
    """Chunks of a file, asked for at once. Only a plain file takes a `start`; others are decompressed.

    They go on to the end of the file, but little is fetched past `stop` until it is wanted.
    """

    def __init__(self, storage: Storage, file: File, limits: Limits, start: int = 0, stop: int | None = None) -> None:
        self._storage, self._file, self._position = storage, file, start
        self._stream: Any
        if file.plain:
            self._open(None if stop is None else max(0, stop - start) + _OVERSHOOT)
        else:
            self._stream = Decompressed(storage.open(file.url), file.name, limits=limits)

    def _open(self, length: int | None) -> None:
        size = self._file.size or 0
        self._stop = size if length is None else min(size, self._position + length)
        self._stream = self._storage.open(self._file.url, self._position, max(self._position, self._stop))

    def _piece(self) -> bytes | memoryview:
        # A stream's own buffer is large, and would be made anew for each small part.
        wanted = min(CHUNK_BYTES, max(self._stop - self._position, 1)) if self._file.plain else 0
        piece: bytes | memoryview = self._stream.read(wanted) if wanted else self._stream.piece()
        return piece

    def __iter__(self) -> Iterator[bytes]:
        more = _OVERSHOOT
        while True:
            while piece := self._piece():
                if self._file.plain:
                    self._file.check_size(self._stream.size)
                self._position += len(piece)
                for start in range(0, len(piece), CHUNK_BYTES):
                    yield bytes(piece[start : start + CHUNK_BYTES])
            self._stream.close()
            if not self._file.plain or self._position >= (self._file.size or 0):
                return
            if self._position < self._stop:
                self._file.check_size(self._position)
            more *= 4
            self._open(more)

    def close(self) -> None:
        self._stream.close()


def peek(chunks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """The first bytes, however the chunks happen to be cut, and all the chunks again."""
    head = b""
    while len(head) < SNIFF_BYTES and (chunk := next(chunks, b"")):
        head += chunk
    return head[:SNIFF_BYTES], itertools.chain([head], chunks)


def skip(chunks: Iterator[bytes], count: int) -> Iterator[bytes]:
    """The chunks without their first `count` bytes."""
    for chunk in chunks:
        if count < len(chunk):
            yield chunk[count:]
        count = max(0, count - len(chunk))
