"""Open a field's bytes with FFmpeg, and nothing else."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from shardline.sources.errors import DataError
from shardline.sources.extras import require
from shardline.sources.media.containers import declared_size
from shardline.sources.storage.lazy import Encoded

# Left to itself, FFmpeg would follow a playlist to other files and to the network. These formats hold their own data.
_FORMATS = (
    "mov matroska avi mpegts mpeg flv ogg gif asf nut rm "
    "aac ac3 aiff amr ape au caf dsf dts dtshd eac3 flac iff ircam loas mlp mp3 mpc mpc8 nistsphere oma qoa shn "
    "sox tak truehd tta voc w64 wav wv xwma"
)
OPEN_OPTIONS = {"format_whitelist": ",".join(_FORMATS.split()), "protocol_whitelist": "none"}
_HEAD_BYTES = 188 * 22  # where a lazy file's declared size is looked for: whole packets of a transport stream


class Readable(Protocol):
    """What FFmpeg needs of a file."""

    def read(self, size: int, /) -> bytes: ...

    def seek(self, offset: int, whence: int = 0, /) -> int: ...

    def tell(self) -> int: ...


def load(extra: str) -> Any:
    """PyAV, in a version that converts colours by a frame's tags."""
    av = require("av", extra)
    if int(av.__version__.partition(".")[0]) < 17:
        raise ImportError(f"This needs av 17 or later, not {av.__version__}. Run: pip install -U av")
    return av


@contextmanager
def opened(data: Encoded, kind: str) -> Iterator[tuple[Any, Any]]:
    """The container and its first stream of a `kind`, "audio" or "video". FFmpeg's errors become `DataError`.

    If a read of a `LazyFile` fails, FFmpeg sees the file end there, and leaving the block raises the read's own error.
    """
    if isinstance(data, bytes):
        with opened_file(io.BytesIO(data), kind, len(data), declared_size(data)) as found:
            yield found
        return
    with data.open() as file:
        declared = declared_size(file.read(_HEAD_BYTES))
        file.seek(0)
        with opened_file(file, kind, data.size, declared) as found:
            yield found


@contextmanager
def opened_file(source: Readable, kind: str, size: int, declared: int = 0) -> Iterator[tuple[Any, Any]]:
    """`opened`, for a file of `size` bytes whose container claims to have `declared` bytes."""
    av = load(kind)
    check_whole(kind, size, declared)  # FFmpeg would take a cut file for a shorter one.
    guard = _Guard(source)
    try:
        with av.open(guard, container_options=OPEN_OPTIONS, metadata_errors="replace") as file:
            cover = av.stream.Disposition.attached_pic
            stream = min(getattr(file.streams, kind), key=lambda one: bool(one.disposition & cover), default=None)
            if stream is None or stream.codec_context is None:
                raise DataError(f"The file has no {kind} stream that FFmpeg can decode.")
            # An MP4's last box may give no size, but its index tells where the last packet ends.
            if "mov" in file.format.name and len(index := stream.index_entries):
                last = index[len(index) - 1]
                check_whole(kind, size, last.pos + last.size)
            stream.codec_context.thread_count = 1  # The pool has a thread for each core already.
            yield file, stream
    except Exception as error:
        if guard.error is None and not isinstance(error, av.FFmpegError):
            raise
        if guard.error is None:
            source.seek(0)
            raise DataError(
                f"Not a whole {kind} file in a format that we read: {error.strerror}. It starts {source.read(12)!r}."  # type: ignore[attr-defined]
            ) from None
    if guard.error is not None:
        raise guard.error


def check_whole(kind: str, size: int, needed: int) -> None:
    """Refuse a file of `size` bytes that should have more."""
    if needed > size:
        raise DataError(f"The {kind} is cut short: it has {size:,} of {needed:,} bytes.")


class _Guard:
    """Keeps a read's exception from FFmpeg, which might retry, or put an error of its own in its place."""

    def __init__(self, source: Readable) -> None:
        self._source = source
        self.error: BaseException | None = None

    def read(self, size: int) -> bytes:
        if self.error is None:
            try:
                return self._source.read(size)
            except BaseException as error:
                self.error = error
        return b""

    def seek(self, offset: int, whence: int = 0) -> int:
        try:
            return self._source.seek(offset, whence)
        except (ValueError, OverflowError):  # A damaged file points before its start, or absurdly far.
            return -1

    def tell(self) -> int:
        return self._source.tell()
