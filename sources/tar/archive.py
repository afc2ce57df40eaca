"""The uncompressed bytes of a tar by offset, whether they come from a file or from a stream."""

from __future__ import annotations

import io
import os
import weakref
from collections.abc import Iterator

from shardline.sources import compression
from shardline.sources.errors import ReadError
from shardline.sources.limits import Limits
from shardline.sources.storage import ByteStream, Storage, redact
from shardline.sources.tar import _scan

BLOCK = 512
NO_END = 1 << 62
RUN_BYTES, _SHORTEST_RUN, _LONGEST_RUN, _ALL_RUNS = 2 << 20, 128 << 10, 8 << 20, 32 << 20
_RUN_MEMBERS = 256

_connected: weakref.WeakSet[Archive] = weakref.WeakSet()


def run_bytes(member_bytes: int = 0) -> int:
    """How much of a tar to make into samples at a time. The tars that are being read share one budget.

    Each run costs the same time in Python, so one of large members is longer.
    """
    wanted = min(max(member_bytes * _RUN_MEMBERS, RUN_BYTES), _LONGEST_RUN)
    return min(max(_ALL_RUNS // max(len(_connected), 1), _SHORTEST_RUN), wanted)


def padded(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


def is_header(data: bytes) -> bool:
    return _scan.find_header(data[:BLOCK], 0) == 0


class FileBytes:
    """A local file, read with `pread`."""

    def __init__(self, descriptor: int, size: int, name: str, stop: int | None) -> None:
        self._descriptor, self._name = descriptor, name
        self.offset = 0  # of the last peek: a stream could not go back before it
        self.end = min(size, NO_END if stop is None else stop)
        self._size = size
        self._modified: int | None = None

    def check(self, size: int, modified: int) -> None:
        """Raise if the file was written to while it was read. Streams see to that themselves."""
        if size != self._size or self._modified not in (None, modified):
            raise OSError("the file changed while it was read. Write new data under new names")
        self._modified = modified

    def window(self, offset: int, size: int) -> int | memoryview:
        """What `_scan.walk` reads from."""
        return self._descriptor

    def peek(self, offset: int, size: int) -> bytes:
        """The bytes at `offset`: fewer than `size` only at the end."""
        self.offset = offset
        return self.read(offset, size)

    def pieces(self, offset: int, size: int, most: int = 1 << 20) -> Iterator[bytes | memoryview]:
        stop = min(offset + size, self.end)
        while offset < stop:
            try:
                piece = os.pread(self._descriptor, min(most, stop - offset), offset)
            except OSError as error:
                raise unreadable(self._name, offset, error) from None
            if not piece:
                raise unreadable(self._name, offset, OSError("the file became shorter while it was read"))
            offset += len(piece)
            yield piece

    def read(self, offset: int, size: int) -> bytes:
        return b"".join(self.pieces(offset, size, 1 << 30))  # joining one piece copies nothing

    def reaches(self, offset: int) -> bool:
        """Whether the data is at least `offset` bytes long."""
        return offset <= self.end


class StreamBytes:
    """`FileBytes` for a stream. Offsets may not go back, and `pieces` and `read` use their bytes up."""

    def __init__(self, stream: ByteStream | compression.Decompressed, offset: int, stop: int | None) -> None:
        self._stream, self.offset = stream, offset
        self.end = NO_END if stop is None else stop
        self._held = memoryview(b"")  # the bytes at `offset`
        self._next = memoryview(b"")  # where those span two pieces, the rest of the second

    def window(self, offset: int, size: int) -> memoryview:
        """At least `size` bytes at `offset`, if there are so many; usually the rest of a piece."""
        self._advance(offset)
        if not self._held:
            self._held = self._take()
        if 0 < len(self._held) < size:
            joined = bytearray(self._held)
            while len(joined) < size and (piece := self._take()):
                missing = size - len(joined)
                joined += piece[:missing]
                self._next = piece[missing:]
            self._held = memoryview(joined)
        return self._held if offset + len(self._held) <= self.end else self._held[: max(self.end - offset, 0)]

    def peek(self, offset: int, size: int) -> bytes:
        return bytes(self.window(offset, size)[:size])

    def pieces(self, offset: int, size: int) -> Iterator[bytes | memoryview]:
        while size and (piece := self.window(offset, 1)[:size]):
            offset, size = offset + len(piece), size - len(piece)
            yield piece

    def read(self, offset: int, size: int) -> bytes:
        whole = io.BytesIO()  # grows with what arrives, not with what a header claims; getvalue() is no copy
        for piece in self.pieces(offset, size):
            whole.write(piece)
        return whole.getvalue()

    def reaches(self, offset: int) -> bool:
        return offset <= self.offset or bool(self.window(offset - 1, 1))

    def unread(self) -> bytes:
        """All that was taken from the stream and not used up."""
        return b"".join([self._held, self._next])

    def _take(self) -> memoryview:
        piece, self._next = self._next or self._stream.piece(), memoryview(b"")
        return piece

    def _advance(self, offset: int) -> None:
        distance, self.offset = offset - self.offset, offset
        if distance > len(self._held):
            distance -= len(self._held)
            self._held, self._next = self._next, memoryview(b"")
            if distance > len(self._held):
                self._stream.skip(distance - len(self._held))
        self._held = self._held[distance:]


Bytes = FileBytes | StreamBytes


def unreadable(name: str, offset: int, error: OSError) -> ReadError:
    return ReadError(f"{name}: reading failed near byte {offset:,}: {error.strerror or error}.")


class Archive:
    """A request for the tar at `url`, from `start` to `stop`. Only `connect` waits or raises."""

    def __init__(self, storage: Storage, url: str, start: int = 0, stop: int | None = None) -> None:
        self.storage, self.url, self.name = storage, url, redact(url)
        self.start, self.stop = start, stop
        self.compressed = False
        self._partial = (start > 0 or stop is not None) and storage.seekable(url)
        self._first = start if self._partial else 0
        self._stream = storage.open(url, self._first, stop if self._partial else None)

    @property
    def ranged(self) -> bool:
        """Whether an offset in the tar can be read again. Known after `connect`."""
        return not self.compressed and self.storage.seekable(self.url)

    def connect(self, limits: Limits) -> Bytes:
        _connected.add(self)
        descriptor = self._stream.descriptor
        data: Bytes
        if descriptor is None:
            data = StreamBytes(self._stream, self._first, self.stop)
        else:
            data = FileBytes(descriptor, self.size or os.fstat(descriptor).st_size, self.name, self.stop)
        if descriptor is not None or not self._first:
            head = data.peek(0, BLOCK)
        elif self.stop is not None and is_header(data.peek(self._first, BLOCK)):
            return data  # an indexed read, which must not cost a second request
        else:
            head = self.storage.read(self.url, 0, BLOCK)
        # The header is asked first, since a member's name may begin like a magic number.
        self.compressed = not is_header(head) and compression.detect(head) is not None
        if not self.compressed:
            return data
        taken = b""
        if self._partial:
            self._stream.close()
            self._stream = self.storage.open(self.url)
        elif isinstance(data, StreamBytes):
            taken = data.unread()
        return StreamBytes(compression.Decompressed(self._stream, self.name, taken, limits), 0, self.stop)

    @property
    def size(self) -> int | None:
        """Of the stored file, once something was read."""
        return self._stream.size

    def close(self) -> None:
        _connected.discard(self)
        self._stream.close()
