"""A reference to a large file, or to a part of a shard, whose bytes are read by ranges when they are needed."""

from __future__ import annotations

import io
import operator
import os
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO, NamedTuple, TypeVar, cast

from shardline.sources.errors import DataError, ReadError, UsageError
from shardline.sources.limits import Limits
from shardline.sources.scope import current
from shardline.sources.storage import lending
from shardline.sources.storage.backends.base import ReplacedError, Stat, replaced
from shardline.sources.storage.recent import Recent
from shardline.sources.storage.settings import Cache, Transport
from shardline.sources.storage.storage import Storage
from shardline.sources.storage.streams import RangeFile
from shardline.sources.storage.urls import basename, is_command, redact

T = TypeVar("T")
Range = tuple[int, int]

_LOCAL_BUFFER, _REMOTE_BUFFER = 32 << 10, 256 << 10

_headers = Recent(48 << 20)
os.register_at_fork(after_in_child=_headers.clear)


class Extent(NamedTuple):
    """Where a lazy file's bytes lie.

    Attributes:
        size: None for all of the object, however large it turns out to be.
        member: Its name, if it is only a part of the object.
        crc: The CRC-32 of all its bytes, if that is known.
    """

    url: str
    start: int = 0
    size: int | None = None
    member: str | None = None
    crc: int | None = None


class LazyFile:
    """A file whose bytes are fetched only when they are read. `lazy=` on a source gives these, and `decode` takes them.

    Making one does no I/O. All its reads see one version of the file, or raise `ReadError`. It is thread-safe, and
    pickles, with its credentials.

    Args:
        url: A path or URL.
        storage_options: With `transport` and `cache`, as for `sl.shards`. If none of the three is given, a file that
            is made in a pipeline's `map` takes those of the source that lies on the same host or in the same bucket.

    >>> file = sl.LazyFile("data/train-0000.tar")
    >>> file.read(257, 262)
    b'ustar'
    >>> with file.open() as opened:
    ...     opened.seek(0, 2) == file.size
    True
    """

    __slots__ = ("_extent", "_head", "_remote", "_stat", "_storage")

    def __init__(
        self,
        url: str | os.PathLike[str],
        *,
        storage_options: Mapping[str, Any] | None = None,
        transport: Transport | None = None,
        cache: Cache | str | os.PathLike[str] | None = None,
    ) -> None:
        if not isinstance(url, str | os.PathLike):
            raise UsageError(f"LazyFile takes a path or a URL, not {type(url).__name__}.")
        url = os.fspath(url)
        if is_command(url):
            raise UsageError(f"{redact(url)} cannot be lazy: a pipe cannot be read by range. Pass the file's URL.")
        borrows = storage_options is None and transport is None and cache is None
        lent = current.scope.lenders.get(url) if borrows and current.scope and current.scope.lenders else None
        self._bind(lent or lending.with_settings(storage_options, cache, transport), Extent(url), None)

    def _bind(self, storage: Storage, extent: Extent, stat: Stat | None) -> None:
        self._storage, self._extent, self._stat = storage, extent, stat
        self._remote = not storage.is_direct(extent.url)
        self._head: tuple[Stat, bytes] | None = None  # what came with the size, until the first read

    @property
    def size(self) -> int:
        """The number of bytes."""
        return self._version().size or 0 if self._extent.size is None else self._extent.size

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        """The bytes `[start, stop)`: fewer only where the file ends."""
        is_first = self._stat is None
        try:
            return self._read([(start, self.size if stop is None else stop)])[0]
        except ReplacedError:
            if not (is_first and self._moves_on()):
                raise
        return self._read([(start, self.size if stop is None else stop)])[0]

    def open(self) -> BinaryIO:
        """A seekable, read-only file, which fetches only the parts that are read."""
        raw = RangeFile(self.read, lambda: self.size)
        return cast(BinaryIO, io.BufferedReader(raw, _REMOTE_BUFFER if self._remote else _LOCAL_BUFFER))

    def _version(self) -> Stat:
        """That of the whole object, as this file first saw it."""
        if self._stat is None:
            url, start, size = self._extent[:3]
            with self._reading():
                is_shared = self._remote and lending.in_pass()
                stat = self._storage.seen(url) if is_shared else self._storage.stat(url, pin=False)
                if stat.size is None:
                    raise UsageError(
                        f"{redact(url)} cannot be lazy: it has no size, so it cannot be read by range. Name a plain "
                        "file, on a server that does not compress it, or leave lazy= out."
                    )
                if size is not None and (stat.size < start + size if self._extent.member else stat.size != size):
                    raise replaced(url)
            self._stat = stat
        return self._stat

    def _moves_on(self) -> bool:
        """After a first read has failed: take up a newer version, if the storage had remembered an older one."""
        old, self._stat = self._stat, None
        try:
            return old is not None and self._version() != old
        finally:
            self._stat = self._stat or old

    def _read(self, ranges: Sequence[Range]) -> list[bytes]:
        stat, size, (url, offset, _, _, crc) = self._version(), self.size, self._extent
        spans = []
        for start, stop in ((operator.index(start), operator.index(stop)) for start, stop in ranges):
            if start < 0 or stop < 0:
                raise UsageError(f"{self!r} has no byte {min(start, stop)}. Offsets count from the start of the file.")
            spans.append((offset + min(start, size), offset + min(max(start, stop), size)))
        (version, head), self._head = self._head or (None, b""), None
        pieces = [head[slice(*spans.pop(0))]] if version == stat and spans and spans[0][1] <= len(head) else []
        with self._reading():
            pieces += self._storage.read_ranges(url, spans, stat) if spans else []
        for piece in pieces:
            if crc is not None and len(piece) == size and zlib.crc32(piece) != crc:
                raise DataError(f"{self._place()}, at byte {offset:,}, does not match its checksum. Restore the file.")
        return pieces

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except ReadError as error:
            error.__dict__["_of_lazy_file"] = True
            if isinstance(error, ReplacedError) and self._storage in lending.unowned():
                self._storage.forget_versions()
            raise

    def _place(self) -> str:
        return redact(self._extent.url) + (f", {self._extent.member}" if self._extent.member else "")

    def __bytes__(self) -> bytes:
        return self.read()

    def __repr__(self) -> str:
        return f"LazyFile({self._place()!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LazyFile) and self._extent[:2] == other._extent[:2]

    def __hash__(self) -> int:
        return hash(self._extent[:2])

    def __deepcopy__(self, memo: Any) -> LazyFile:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (lending.pack(self._storage), self._extent, self._stat)


def refer(storage: Storage, extent: Extent, stat: Stat | None = None) -> LazyFile:
    """A source's reference. `stat` is the version of the object that the source has read from, if it has."""
    file = LazyFile.__new__(LazyFile)
    file._bind(storage, extent, stat)
    return file


def _received(storage: lending.Packed, extent: Extent, stat: Stat | None) -> LazyFile:
    return refer(lending.unpack(storage), extent, stat)


def mark_of(file: LazyFile) -> str:
    """Tells one reference from another without a read, and stays the same when the data is moved or signed anew."""
    return file._extent.member or basename(file._extent.url)


def is_storage_fault(error: BaseException) -> bool:
    """Whether a lazy file's bytes could not be had, which says nothing against the sample."""
    return isinstance(error, ReadError) and "_of_lazy_file" in vars(error)


def reworded(fault: BaseException, message: str) -> ReadError:
    """A storage fault of the same kind, with another message."""
    error = cast(ReadError, type(fault)(message))
    vars(error).update(vars(fault))
    error.__cause__ = fault
    return error


Encoded = bytes | LazyFile


def size_of(data: Encoded) -> int:
    """The length of a field, wherever its bytes are."""
    return len(data) if isinstance(data, bytes) else data.size


def expect_head(data: Encoded, count: int) -> None:
    """Say that a file is read from its start first. If its size takes a request, that brings `count` bytes too."""
    if isinstance(data, LazyFile) and data._remote and not (data._stat or data._extent.start) and lending.in_pass():
        with data._reading():
            data._head = data._storage.first_sight(data._extent.url, count)


def is_remote(data: Encoded) -> bool:
    """Whether a read waits for a server, so that fewer and larger reads pay."""
    return isinstance(data, LazyFile) and data._remote


def read_whole(data: Encoded, limits: Limits) -> bytes:
    """All the bytes of a field, unless they are more than a source would load."""
    if not isinstance(data, LazyFile):
        return data
    limits.check("member_bytes", data.size, f"{data._place()}, which would be read whole")
    return data.read()


def read_range(data: Encoded, start: int, stop: int) -> bytes:
    """The bytes `[start, stop)` of a field: fewer only where it ends."""
    return data[start:stop] if isinstance(data, bytes) else data.read(start, stop)


def read_ranges(data: Encoded, ranges: Sequence[Range]) -> list[bytes]:
    """`read_range` for each, with a request each, all in flight at once."""
    return [data[start:stop] for start, stop in ranges] if isinstance(data, bytes) else data._read(ranges)


def remembered(data: Encoded, kind: str, build: Callable[[], T]) -> T:
    """What `build` makes of a file's header, made once for all the samples that share the file.

    The result is shared among threads, so it must not change, and must not read under a lock of its own. Its `nbytes`
    counts against the memory for headers.
    """
    if isinstance(data, bytes):
        return build()
    stat, (url, start) = data._version(), data._extent[:2]
    # Where the storage tells no version, a header is trusted only as long as the file's size is.
    if stat.version is None and not lending.in_pass():
        return build()
    version = data._storage.era() if stat.version is None else stat.version
    return _headers.get((url if data._remote else os.path.abspath(url), stat.size, version, start, kind), build)
