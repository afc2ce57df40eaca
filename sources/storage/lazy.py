"""A reference to a large file, or to a part of a shard, whose bytes are read by ranges when they are needed."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, BinaryIO, TypeVar, cast

from shardline.sources.errors import DataError
from shardline.sources.storage.storage import Storage
from shardline.sources.storage.urls import redact

T = TypeVar("T")
Range = tuple[int, int]

_storage = Storage()
_headers: dict[Any, Any] = {}


class LazyFile:
    """A file whose bytes are fetched only when they are read."""

    def __init__(self, url: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None) -> None:
        self._storage = Storage(storage_options) if storage_options else _storage
        self._url, self._start = os.fspath(url), 0
        self._size: int | None = None

    @property
    def size(self) -> int:
        """The number of bytes."""
        if self._size is None:
            self._size = self._storage.stat(self._url).size or 0
        return self._size

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        """The bytes `[start, stop)`: fewer only where the file ends."""
        stop = self.size if stop is None else min(stop, self.size)
        data = self._storage.read(self._url, self._start + start, self._start + stop) if start < stop else b""
        if len(data) < stop - start:
            raise DataError(f"{redact(self._url)} is cut short.")
        return data

    def open(self) -> BinaryIO:
        """A seekable, read-only file."""
        return cast(BinaryIO, io.BytesIO(self.read()))


Encoded = bytes | LazyFile


def size_of(data: Encoded) -> int:
    """The length of a field, wherever its bytes are."""
    return len(data) if isinstance(data, bytes) else data.size


def is_remote(data: Encoded) -> bool:
    """Whether a read waits for a server, so that fewer and larger reads pay."""
    return isinstance(data, LazyFile) and not data._storage.is_local(data._url)


def read_range(data: Encoded, start: int, stop: int) -> bytes:
    """The bytes `[start, stop)` of a field: fewer only where it ends."""
    return data[start:stop] if isinstance(data, bytes) else data.read(start, stop)


def read_ranges(data: Encoded, ranges: Sequence[Range]) -> list[bytes]:
    """`read_range` for each, with a request each, all in flight at once."""
    return [read_range(data, start, stop) for start, stop in ranges]


def remembered(data: Encoded, kind: str, build: Callable[[], T]) -> T:
    """What `build` makes of a file's header, made once for all the samples that share the file.

    The result is shared among threads, so it must not change. Its `nbytes` counts against the memory for headers.
    """
    if isinstance(data, bytes):
        return build()
    key = (data._url, data._start, kind)
    if key not in _headers:
        _headers[key] = build()
    return cast(T, _headers[key])
