"""The sound track of a video, on the container's clock."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from shardline.sources.errors import DataError
from shardline.sources.extras import require
from shardline.sources.limits import Limits
from shardline.sources.media.containers import CLUSTER, MP4_BOXES, boxes, declared_size
from shardline.sources.media.excerpts.index import Irregular, Samples
from shardline.sources.media.excerpts.packets import LEADS, PacketIndex
from shardline.sources.media.excerpts.replayed import Fetched, Replayed
from shardline.sources.media.ffmpeg import check_whole, opened_file
from shardline.sources.media.lengths import check_clusters, check_ogg
from shardline.sources.media.seeking import mp4
from shardline.sources.media.seeking.index import NoIndex, Parts
from shardline.sources.media.seeking.pieces import Pieces
from shardline.sources.media.sound import check_packet, samples_of, verify_checksums
from shardline.sources.storage.lazy import Encoded, Range, is_remote, read_whole, remembered

_HEADER_AHEAD, _CLIP_AHEAD = 8 << 10, 128 << 10
_MOST_BOXES = 16
_LEAD = 0.25  # seconds in which a decoder settles, for all that one can hear
_JITTER = 0.02  # seconds by which a frame's time may be off before that counts as a gap
_INTERLEAVING = 12.0  # seconds by which sound may lag behind the frames in a file


class _Header(NamedTuple):
    """An MP4's list of packets, or else the bytes that FFmpeg reads to open the file and to seek in it."""

    table: PacketIndex | None
    fetched: Fetched

    @property
    def nbytes(self) -> int:
        return self.fetched.nbytes + (self.table.nbytes if self.table else 0)


class Stretch(NamedTuple):
    """Samples, their rate, and the time of the first, in samples."""

    samples: Samples
    rate: int
    first: int


def mp4_table(data: Encoded, limits: Limits) -> PacketIndex | None:
    """The list of the first sound track's packets, if the file is an MP4 that has a complete one."""
    if isinstance(data, bytes) and data[4:8] not in MP4_BOXES:
        return None
    return remembered(data, "sound header", lambda: _read_header(data, limits)).table


def demuxed(data: Encoded, start: float, end: float, limits: Limits) -> Stretch:
    """The sound between two times, with each packet where the container's clock puts it, and silence in the gaps."""
    earlier = Fetched()
    if isinstance(data, bytes):
        check_ogg(data)  # FFmpeg passes over a damaged page, which would then look like a gap.
    else:
        earlier = remembered(data, "sound header", lambda: _read_header(data, limits)).fetched
    source, lead = Replayed(data, _CLIP_AHEAD, earlier), _LEAD
    while True:
        with _opened(source, data) as (file, stream):
            verify_checksums(stream.codec_context)
            origin = float((stream.start_time or 0) * stream.time_base)
            target = start - lead - min(LEADS.get(stream.codec_context.name, 0), _LEAD)
            if is_sought := _seeks(file) and target > origin:
                file.seek(int(target * 1_000_000))
            frames = _frames(file, stream, source, end)
            if stretch := _placed(frames, stream, start, end, start - _LEAD / 2 if is_sought else math.inf, limits):
                return stretch
        lead = 4 * lead + 1  # The sound for that time lies earlier in the file, or there is a gap.


@contextmanager
def _opened(source: Replayed, data: Encoded) -> Iterator[tuple[Any, Any]]:
    source.seek(0)
    declared = declared_size(data if isinstance(data, bytes) else source.read(_HEADER_AHEAD // 188 * 188))
    source.seek(0)
    with opened_file(source, "audio", source.size, declared) as (file, stream):
        if "mov" in file.format.name:  # Its demuxer then passes over the other tracks' bytes.
            for other in file.streams:
                if other is not stream:
                    other.discard = require("av.stream", "audio").Discard.all
        yield file, stream


def _seeks(file: Any) -> bool:
    return bool(file.format.name.startswith(("mov", "matroska")))


def _read_header(data: Encoded, limits: Limits) -> _Header:
    source, table = Replayed(data, _HEADER_AHEAD, Fetched()), None
    head = source.read(_HEADER_AHEAD)
    if head.startswith(b"OggS"):
        check_ogg(read_whole(data, limits))
    elif head[4:8] in MP4_BOXES:
        _check_boxes(source, limits)
        if is_remote(data) and b"mvex" in head:
            source.prefetch([span for span in _fragment_lists(data, limits) if span[0] >= len(head)])
    with _opened(source, data) as (file, stream):
        if "mov" in file.format.name:
            with suppress(Irregular):
                table = PacketIndex.from_table(file, stream)
        elif _seeks(file):
            file.seek(0)  # The first seek reads the cues.
    return _Header(table, Fetched() if table and table.origin is not None else source.fetched())


def _check_boxes(source: Replayed, limits: Limits) -> None:
    """Refuse an MP4 that ends inside its header or its first packets. FFmpeg reads the same places."""
    at, wanted = 0, {b"moov", b"mdat"}
    for _ in range(_MOST_BOXES):
        source.seek(at)
        if not wanted or (box := next(boxes(source.read(16), 0, source.size - at), None)) is None:
            return
        at += box.stop
        if box.name in wanted:
            check_whole("audio", source.size, at)
            wanted.remove(box.name)
            if box.name == b"moov":  # All of it in one request, and the first packets with it.
                source.read(box.stop)
                if source.tell() < at:
                    limits.check("member_bytes", box.stop, "The header of an MP4")
                    source.prefetch([(source.tell(), min(at + 4 * _HEADER_AHEAD, source.size))])


def _fragment_lists(data: Encoded, limits: Limits) -> list[Range]:
    """Where a video's fragments list their packets. With no `sidx` box, FFmpeg reads those one after the other."""
    file = Pieces(data, limits)
    with suppress(NoIndex):
        if b"sidx" not in file.read(0, _HEADER_AHEAD) and isinstance(parts := mp4.read_index(file).frames, Parts):
            return sorted({(start, min(stop, file.size)) for start, stop in parts.ranges.tolist()})
    return []


def _frames(file: Any, stream: Any, source: Replayed, end: float) -> Iterator[Any]:
    is_matroska, before = file.format.name.startswith("matroska"), None
    for packet in file.demux():
        if packet.stream is stream:
            if is_matroska and before is not None and _is_gap(before, packet):
                _check_gap(source, before.pos, source.size if packet.pos is None else packet.pos)
            before = before if packet.pos is None else packet
            yield from check_packet(packet, stream).decode()
        elif packet.stream.type == "video" and (packet.pts or 0) * packet.stream.time_base > end + _INTERLEAVING:
            yield from stream.decode(None)
            return


def _is_gap(before: Any, packet: Any) -> bool:
    """Whether time passes between two packets. The empty one that ends a stream has no time."""
    if packet.pts is None or before.pts is None:
        return not packet.size
    return bool((packet.pts - before.pts - (before.duration or 0)) * before.time_base > _JITTER)


def _check_gap(source: Replayed, start: int, stop: int) -> None:
    """Tell a pause in a Matroska file's sound from damage between two offsets, which FFmpeg passes over."""
    here, back, low, at = source.tell(), 1 << 12, start, -1
    while at < 0 and low:
        source.seek(low := max(start - back, 0))
        pieces = iter(lambda: source.read(max(stop - source.tell(), 0)), b"")
        held, back = b"".join(pieces), 4 * back
        if (at := held.rfind(CLUSTER, 0, start - low)) >= 0:
            check_clusters(held, at, len(held), low)
    source.seek(here)


def _placed(
    frames: Iterator[Any], stream: Any, start: float, end: float, latest: float, limits: Limits
) -> Stretch | None:
    """None if no frame is as early as `latest`, so that some may be missing."""
    stretch, at, packers = None, 0, dict[Any, Any]()
    for frame in frames:
        rate, time = frame.sample_rate, None if frame.pts is None else float(frame.pts * stream.time_base)
        if stretch is None:
            if (math.inf if time is None else time) > latest:
                return None
            stretch, at = _silence(rate, frame.layout.nb_channels, start, end, limits), round((time or 0) * rate)
        elif time is not None and abs(time - at / rate) > _JITTER:
            at = round(time * rate)
        if rate != stretch.rate or frame.layout.nb_channels not in (1, stretch.samples.shape[1]):
            raise DataError("The sound track changes its rate or its channels midway. Encode it again.")
        low, high = max(at, stretch.first), min(at + frame.samples, stretch.first + len(stretch.samples))
        if low < high:
            stretch.samples[low - stretch.first : high - stretch.first] = samples_of(frame, packers)[
                low - at : high - at
            ]
        if (at := at + frame.samples) >= stretch.first + len(stretch.samples):
            break
    if stretch is None and latest == math.inf:
        return _silence(stream.sample_rate, stream.layout.nb_channels, start, end, limits)
    return stretch


def _silence(rate: int, channels: int, start: float, end: float, limits: Limits) -> Stretch:
    if rate <= 0 or channels <= 0:
        raise DataError("The sound track has no rate or no channels.")
    first, stop = math.floor(start * rate), math.ceil(end * rate)
    limits.check("field_bytes", 4 * channels * (stop - first), "The sound, decoded")
    return Stretch(np.zeros((stop - first, channels), np.float32), rate, first)
