"""Read the files of many samples: local ones together, and remote ones many at once and ahead of time."""

from __future__ import annotations

import os
import threading
import zipfile
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from shardline.sources.catalog import LOCAL_GAP
from shardline.sources.errors import DataError, NotFoundError, ReadError, UsageError
from shardline.sources.lazy_fields import LazyFields
from shardline.sources.loose import _whole
from shardline.sources.loose.finding import Fields
from shardline.sources.loose.naming import UNKNOWN, File, Member, Stored, place, spellings
from shardline.sources.loose.zips import content_start, unpack
from shardline.sources.storage import ByteStream, Storage
from shardline.sources.storage.backends.local import file_stat
from shardline.sources.storage.lazy import Extent, LazyFile, refer

_SPAN_BYTES = 1 << 20  # of neighbours in a zip, in one request
_LOCAL_BYTES, _LOCAL_FILES = 2 << 20, 256  # read together
_MOST_OPEN = 1024

Content = bytes | LazyFile | DataError


class _Request:
    """One file, or some members that lie together in a zip. A `stop` of 0 stands for files that `_whole` reads.

    A lazy one asks for no more than a member's header.
    """

    def __init__(self, file: Stored, start: int, stop: int, is_lazy: bool = False) -> None:
        self.files, self.start, self.stop, self.size = [file], start, stop, file.size
        self.stream: ByteStream | None = None
        self.is_waiting, self.is_lazy = True, is_lazy

    def absorb(self, other: _Request) -> bool:
        """Take over the next request, if the two are better made as one."""
        first, file = self.files[0], other.files[0]
        if self.is_lazy or other.is_lazy:
            return False
        if isinstance(first, Member) and isinstance(file, Member):
            fits = 0 <= other.start - self.stop <= LOCAL_GAP and other.stop - self.start <= _SPAN_BYTES
        else:
            fits = not (self.stop or other.stop) and self.size < _LOCAL_BYTES and len(self.files) < _LOCAL_FILES
        if fits:
            self.files.append(file)
            self.stop, self.size = other.stop, self.size + other.size
        return fits


class Fetches:
    """All that is asked of one source. Requests begin in the order of asking, as the storage has room for them.

    Args:
        guess: So many bytes are asked for of a file whose size is not known. Any more take a second request.
        lazy: The fields whose files are given as references.
    """

    def __init__(self, storage: Storage, guess: int = 1 << 20, lazy: LazyFields | None = None) -> None:
        self._storage, self._guess, self._lazy = storage, guess, lazy
        self._waiting: deque[_Request] = deque()
        self._lock, self._open = threading.Lock(), 0

    def begin(self, samples: Sequence[Fields]) -> deque[_Request]:
        """Ask for the samples' files. The result is for `loaded`, and in the end for `end`."""
        requests: deque[_Request] = deque()
        for fields in samples:
            for field, file in fields.items():
                if not isinstance(file, bytes):
                    request = _lazy_request(file) if self._lazy and field in self._lazy else self._request(file)
                    if not (requests and requests[-1].absorb(request)):
                        requests.append(request)
        self._waiting.extend([r for r in requests if r.stop and not self._storage.is_direct(r.files[0].url)])
        self._open_more()
        return requests

    def _request(self, file: Stored) -> _Request:
        if isinstance(file, Member):
            return _Request(
                file, file.start, file.stop if file.size <= self._storage.limits.member_bytes else file.start + 1
            )
        if not 0 <= file.size <= self._storage.limits.member_bytes:
            return _Request(file, 0, self._guess)
        is_plain = file.url.startswith("/") and file.version and self._storage.is_direct("/")
        return _Request(file, 0, 0 if is_plain else file.size + 1)  # one byte more shows that it has grown

    def _open_more(self) -> None:
        with self._lock:
            while self._waiting and self._open < _MOST_OPEN and self._storage.has_room():
                if (request := self._waiting.popleft()).is_waiting:
                    request.stream = self._open_stream(request)
                    self._open += 1

    def _open_stream(self, request: _Request) -> ByteStream:
        return self._storage.open(request.files[0].url, request.start, request.stop, needs_ranges=request.is_lazy)

    def _withdraw(self, request: _Request) -> ByteStream | None:
        """The request's stream, if it has begun. If not, it will not."""
        with self._lock:
            stream, request.stream, request.is_waiting = request.stream, None, False
            self._open -= stream is not None
        return stream

    def loaded(self, samples: Sequence[Fields], requests: deque[_Request]) -> Iterator[dict[str, Any] | DataError]:
        """Each sample with bytes for its files, or the error of the first that cannot be read."""
        contents = self._contents(requests)
        for fields in samples:
            sample = {field: value if isinstance(value, bytes) else next(contents) for field, value in fields.items()}
            yield next((value for value in sample.values() if isinstance(value, DataError)), sample)

    def end(self, requests: deque[_Request]) -> None:
        """Release those that were not read."""
        while requests:
            if (stream := self._withdraw(requests.pop())) is not None:
                stream.close()
        with self._lock:
            while self._waiting and not self._waiting[0].is_waiting:
                self._waiting.popleft()

    def _contents(self, requests: deque[_Request]) -> Iterator[Content]:
        while requests:
            request = requests.popleft()
            if not request.stop and not request.is_lazy:
                yield from self._local([file for file in request.files if isinstance(file, File)])
                continue
            contents: list[Content]
            try:
                contents = [self._reference(request)] if request.is_lazy else self._fetched(request)
            except DataError as error:
                contents = [error] * len(request.files)
            self._open_more()
            yield from contents

    def _local(self, files: list[File]) -> Iterator[Content]:
        contents = _whole.read_files([(os.fsencode(file.url), file.size, int(file.version)) for file in files])
        self._storage.count({"bytes": sum(len(data) for data in contents if data)})
        for file, data in zip(files, contents):
            try:
                if data is None:  # the storage tries again, and words the error
                    data = self._storage.read(file.url)
                    about = os.stat(file.url)
                    if len(data) != file.size or str(about.st_mtime_ns) != file.version:
                        raise _changed(file)
            except (DataError, OSError) as error:
                yield error if isinstance(error, DataError) else _changed(file)
            else:
                yield data

    def _fetched(self, request: _Request) -> list[Content]:
        file, start, stop, storage = request.files[0], request.start, request.stop, self._storage
        stream = self._withdraw(request)
        if isinstance(file, Member):
            span = memoryview(storage.read(file.url, start, stop) if stream is None else _drain(stream, stop - start))
            return [self._unpacked(each, span, start) for each in request.files if isinstance(each, Member)]
        try:
            data = _drain(stream := storage.open(file.url, 0, stop) if stream is None else stream, stop)
        except NotFoundError:
            for url in islice(spellings(file.url), 1, None):
                with suppress(NotFoundError):
                    return [storage.read(url)]
            raise
        storage.limits.check("member_bytes", stream.size or len(data), place(file))
        if len(data) == stop and stream.size != stop and not 0 <= file.size < stop:
            data += storage.read(
                file.url, stop, storage.limits.member_bytes + 1 if stream.size is None else stream.size
            )
            storage.limits.check("member_bytes", len(data), place(file))
        if file.size not in (UNKNOWN, len(data)):
            raise _changed(file)
        return [data]

    def _reference(self, request: _Request) -> LazyFile:
        file, storage = request.files[0], self._storage
        if isinstance(file, Member):
            if file.method != zipfile.ZIP_STORED:
                raise UsageError(
                    f"{place(file)} cannot be lazy: it is deflated, so a byte can be reached only by reading all "
                    "before it. Zip the files without compression (zip -0), or leave lazy= out."
                )
            stream = self._withdraw(request)
            header = _drain(self._open_stream(request) if stream is None else stream, request.stop - request.start)
            extent = Extent(file.url, file.start + content_start(file, header), file.size, file.name, file.crc)
            return refer(storage, extent, storage.seen(file.url))
        if file.size == UNKNOWN:
            urls = spellings(file.url)
            return refer(storage, Extent(next(filter(storage.exists, urls), file.url) if urls[1:] else file.url))
        is_plain = file.url.startswith("/") and file.version.isdecimal()
        return refer(
            storage, Extent(file.url, 0, file.size), file_stat(file.size, int(file.version)) if is_plain else None
        )

    def _unpacked(self, member: Member, span: memoryview, start: int) -> Content:
        try:
            self._storage.limits.check("member_bytes", member.size, place(member))
            return unpack(member, span[member.start - start : member.stop - start])
        except DataError as error:
            return error


def _lazy_request(file: Stored) -> _Request:
    if isinstance(file, Member):
        return _Request(file, file.start, max(file.stop - file.stored, file.start + 1), True)
    return _Request(file, 0, 0, True)


def _drain(stream: ByteStream, most: int) -> bytes:
    with stream:
        pieces = []
        while most > 0 and (piece := stream.piece()):
            pieces.append(bytes(piece))
            most -= len(piece)
        return b"".join(pieces)


def _changed(file: File) -> ReadError:
    return ReadError(f"{place(file)} has changed since it was listed. Leave files unchanged while they are read.")
