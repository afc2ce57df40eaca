"""The stream that readers get, and a seekable file over ranged reads."""

from __future__ import annotations

import io
from typing import TYPE_CHECKING, Any

from shardline.sources.errors import UsageError

if TYPE_CHECKING:
    from shardline.sources.storage.storage import Storage

_PIECE = 1 << 20


class ByteStream(io.RawIOBase):
    """The bytes of an object, or of a range of it, in order. A fault is retried or raised, never an end.

    Attributes:
        size: Of the whole object. Known after the first read, where the storage tells.
    """

    size: int | None = None
    _scratch: memoryview | None = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        """Fill the start of `buffer`, and return the count: 0 only at the end."""
        raise NotImplementedError

    def piece(self) -> memoryview:
        """The next bytes, valid until the next call on this stream; empty at the end."""
        if self._scratch is None:
            self._scratch = memoryview(bytearray(_PIECE))
        return self._scratch[: self.readinto(self._scratch)]

    def skip(self, n: int) -> None:
        """Pass over `n` bytes, without reading them where the storage can seek."""
        buffer = memoryview(bytearray(min(n, _PIECE)))
        while n > 0 and (count := self.readinto(buffer[:n])):
            n -= count

    @property
    def descriptor(self) -> int | None:
        """For a plain local file, an open descriptor for `os.pread`. It closes with the stream."""
        return None

    def readall(self) -> bytes:
        whole = io.BytesIO()
        while piece := self.piece():
            whole.write(piece)
        return whole.getvalue()

    def close(self) -> None:
        self._scratch = None
        super().close()

    def _check_open(self) -> None:
        if self.closed:
            raise UsageError("The stream is closed.")


class RangeFile(io.RawIOBase):
    """A read-only file whose every read is one `Storage.read`."""

    def __init__(self, storage: Storage, url: str) -> None:
        self._storage, self._url, self._position = storage, url, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            offset += self._size()
        elif whence == io.SEEK_CUR:
            offset += self._position
        if offset < 0:
            raise OSError(22, "A file has no position before its start")
        self._position = offset
        return offset

    def _size(self) -> int:
        size = self._storage.stat(self._url).size
        if size is not None:
            return size
        with self._storage.open(self._url) as stream:
            return sum(map(len, iter(stream.piece, b"")))

    def read(self, size: int | None = -1) -> bytes:
        stop = None if size is None or size < 0 else self._position + size
        data = self._storage.read(self._url, self._position, stop)
        self._position += len(data)
        return data

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)
