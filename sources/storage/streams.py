"""The streams that readers get."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Callable
from typing import Any

from shardline.sources.errors import UsageError
from shardline.sources.storage.backends.base import replaced
from shardline.sources.storage.backends.local import FileBody, failure, stat_of
from shardline.sources.storage.fetcher import Feed, Fetcher
from shardline.sources.storage.session import Session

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
        raise NotImplementedError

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


class LocalStream(ByteStream):
    """A file of this machine, read on the caller's thread. The system reads ahead."""

    def __init__(self, session: Session, url: str, start: int, stop: int | None) -> None:
        self._session, self._url, self._position, self._stop = session, url, start, stop
        self._body: FileBody | None = None
        self._passed = 0  # of a named pipe, the bytes read

    def _opened(self) -> FileBody:
        self._check_open()
        return self._body or self._session.call(self._url, lambda *_: self._open())

    def _open(self) -> FileBody:
        self._release()
        body = self._body = FileBody(self._url, 0)
        try:
            self.size = self._session.versions.pin(self._url, body.stat).size
        except BaseException:
            self._release()
            raise
        return body

    @property
    def descriptor(self) -> int | None:
        body = self._opened()
        return body.file.fileno() if body.ranged else None

    def readinto(self, buffer: Any) -> int:
        body, view = self._opened(), memoryview(buffer).cast("B")
        if self._stop is not None:
            view = view[: max(0, self._stop - self._position)]
        try:
            count = self._read(body, view) if view else 0
        except OSError:  # a network mount may recover; anything else is raised with its place
            count = self._session.call(self._url, lambda *_: self._read_again(view))
        if body.ranged and stat_of(os.fstat(self._opened().file.fileno())) != body.stat:
            raise replaced(self._url)
        self._position += count
        self._session.count("bytes", count)
        return count

    def _read(self, body: FileBody, view: memoryview) -> int:
        if body.ranged:
            return os.preadv(body.file.fileno(), [view], self._position)
        while True:
            behind = self._position - self._passed
            count = body.file.readinto(view[: behind or len(view)]) or 0
            self._passed += count
            if not (behind and count):
                return count

    def _read_again(self, view: memoryview) -> int:
        body = self._open() if self.size is not None else self._opened()
        try:
            return self._read(body, view)
        except OSError as error:
            raise failure(error) from None

    def skip(self, n: int) -> None:
        self._position += n

    def _release(self) -> None:
        body, self._body = self._body, None
        if body is not None:
            body.close()

    def close(self) -> None:
        self._release()
        super().close()


class FetchedStream(ByteStream):
    """Bytes that the fetcher's threads read ahead."""

    def __init__(self, fetcher: Fetcher, feed: Feed) -> None:
        self.feed, self._fetcher, self._process = feed, fetcher, os.getpid()

    def _take(self, limit: int) -> memoryview:
        self._check_open()
        if os.getpid() != self._process:
            raise UsageError("This stream was opened before a fork. Open it again in this process.")
        piece = self._fetcher.take(self.feed, limit)
        self.size = self.feed.size
        return piece

    def piece(self) -> memoryview:
        return self._take(sys.maxsize)

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        piece = self._take(len(view)) if view else view
        view[: len(piece)] = piece
        return len(piece)

    def skip(self, n: int) -> None:
        target = self.feed.position + n
        while self.feed.position < target and not self._fetcher.jump(self.feed, target):
            if not self._take(target - self.feed.position):
                return

    def close(self) -> None:
        if not self.closed and os.getpid() == self._process:
            self._fetcher.close([self.feed])
        super().close()

    def __del__(self) -> None:
        if not self.closed and os.getpid() == self._process:
            self._fetcher.abandon(self.feed)


class RangeFile(io.RawIOBase):
    """A read-only file whose every read is one call of `read(start, stop)`."""

    def __init__(self, read: Callable[[int, int | None], bytes], size: Callable[[], int]) -> None:
        self._read, self._size, self._position = read, size, 0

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

    def read(self, size: int | None = -1) -> bytes:
        stop = None if size is None or size < 0 else self._position + size
        data = self._read(self._position, stop)
        self._position += len(data)
        return data

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)
