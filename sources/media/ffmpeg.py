"""Open a field's bytes with FFmpeg, and nothing else."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from shardline.sources.errors import DataError
from shardline.sources.extras import require
from shardline.sources.media.containers import declared_size

# Left to itself, FFmpeg would follow a playlist to other files and to the network. These formats hold their own data.
_FORMATS = (
    "mov matroska avi mpegts mpeg flv ogg gif asf nut rm "
    "aac ac3 aiff amr ape au caf dsf dts dtshd eac3 flac iff ircam loas mlp mp3 mpc mpc8 nistsphere oma qoa shn "
    "sox tak truehd tta voc w64 wav wv xwma"
)
OPEN_OPTIONS = {"format_whitelist": ",".join(_FORMATS.split()), "protocol_whitelist": "none"}


def load(extra: str) -> Any:
    """PyAV, in a version that converts colours by a frame's tags."""
    av = require("av", extra)
    if int(av.__version__.partition(".")[0]) < 17:
        raise ImportError(f"This needs av 17 or later, not {av.__version__}. Run: pip install -U av")
    return av


@contextmanager
def opened(data: bytes, kind: str) -> Iterator[tuple[Any, Any]]:
    """The container and its first stream of a `kind`, "audio" or "video". FFmpeg's errors become `DataError`."""
    av = load(kind)
    if (size := declared_size(data)) > len(data):  # FFmpeg would take a cut file for a shorter one.
        raise DataError(f"The {kind} is cut short: it has {len(data):,} of {size:,} bytes.")
    try:
        with av.open(io.BytesIO(data), container_options=OPEN_OPTIONS, metadata_errors="replace") as file:
            cover = av.stream.Disposition.attached_pic
            stream = min(getattr(file.streams, kind), key=lambda one: bool(one.disposition & cover), default=None)
            if stream is None or stream.codec_context is None:
                raise DataError(f"The file has no {kind} stream that FFmpeg can decode.")
            # An MP4's last box may give no size, but its index tells where the last packet ends.
            if "mov" in file.format.name and len(index := stream.index_entries):
                last = index[len(index) - 1]
                if (size := last.pos + last.size) > len(data):
                    raise DataError(f"The {kind} is cut short: it has {len(data):,} of {size:,} bytes.")
            stream.codec_context.thread_count = 1  # The pool has a thread for each core already.
            yield file, stream
    except av.FFmpegError as error:
        raise DataError(
            f"Not a whole {kind} file in a format that we read: {error.strerror}. It starts {data[:12]!r}."
        ) from None
