"""Find and decode chosen frames of a video."""

from __future__ import annotations

import itertools
import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from fractions import Fraction
from typing import Any, NamedTuple, TypeVar

import numpy as np

from shardline.sources.errors import DataError, ReadError, ShardlineWarning
from shardline.sources.extras import require
from shardline.sources.hashing import Numbers
from shardline.sources.limits import Limits
from shardline.sources.media.containers import MATROSKA, MP4_BOXES, Border, border
from shardline.sources.media.display import Picture
from shardline.sources.media.ffmpeg import opened
from shardline.sources.media.lengths import check_matroska
from shardline.sources.media.seeking import matroska, mp4
from shardline.sources.media.seeking.decoding import Seeker
from shardline.sources.media.seeking.index import REMUX, FalseGuide, Index, Listing, NoIndex, Parts, Seconds
from shardline.sources.media.seeking.parts import Explorer
from shardline.sources.media.seeking.pieces import Pieces
from shardline.sources.storage.lazy import Encoded, LazyFile, expect_head, remembered
from shardline.sources.storage.turns import room_for_header

T = TypeVar("T")
Spans = Sequence[tuple[float, float]]

_HEAD_BYTES = 16 << 10  # the first read of a lazy file: as a rule, enough to tell where its index is


class Video(ABC):
    """The frames of a video. Their times are seconds from the first frame, and strictly increase."""

    is_listed = True  # whether `times()` is cheap. If not, it reads much of the file: ask for spans.

    @property
    def last(self) -> float:
        """The last frame's time."""
        return float(self.times()[-1])

    @property
    @abstractmethod
    def origin(self) -> float:
        """The first frame's time on the container's clock, which its sound shares."""

    @abstractmethod
    def times(self, spans: Spans | None = None) -> Seconds:
        """Every frame's time. Do not write to the array.

        With `spans`, a video that is not `is_listed` gives at least every frame in each span and the frame on each
        side of it. It may give others too, with gaps between them.
        """

    @abstractmethod
    def pictures(self, times: Sequence[float]) -> Iterator[Picture]:
        """One picture for each of `times`, equal to that of a whole decode.

        The times must be distinct, increasing, and among those that `times` gave.
        """

    @abstractmethod
    def every_picture(self) -> Iterator[Picture]:
        """All the pictures, by a whole decode."""


def with_video(data: Encoded, limits: Limits, job: Callable[[Video], T]) -> T:
    """What `job` makes of the video. It is called again if the packets' times prove a false guide.

    Of a `LazyFile` only the index and the needed packets are read. One with no index that we can rely on is read
    whole, with a warning.
    """
    if isinstance(data, bytes):
        return _with_bytes(data, limits, job)
    try:
        with room_for_header() as reserve:
            return _with_index(data, limits, job, reserve)
    except NoIndex as error:
        reason = str(error)
    limits.check("member_bytes", data.size, f"A video that is read whole, because {reason}")
    result = _with_bytes(data.read(), limits, job)
    warnings.warn(f"A lazy video is read whole, because {reason}. {REMUX}", ShardlineWarning, stacklevel=1)
    return result


def advance(data: Encoded, limits: Limits) -> float:
    """What to add to `Video.origin` to be in step with the sound, in an MP4 that was trimmed between two frames."""
    if isinstance(data, bytes) and data[4:8] not in MP4_BOXES:
        return 0
    try:
        return remembered(data, "video index", lambda: _read_index(Pieces(data, limits))).advance
    except ReadError:
        raise
    except (NoIndex, DataError):  # FFmpeg has decoded the frames all the same, so its times stand.
        return 0


def _with_bytes(data: bytes, limits: Limits, job: Callable[[Video], T]) -> T:
    with open_track(data, limits) as track:
        if (shown := timeline(track.stream, track.packets)) is not None:
            with suppress(FalseGuide):
                return job(_Demuxed(track, shown))
        return job(_Swept(track))


def _with_index(data: LazyFile, limits: Limits, job: Callable[[Video], T], reserve: Callable[[int], None]) -> T:
    expect_head(data, _HEAD_BYTES)
    file = Pieces(data, limits)
    with file.for_header(reserve):
        index = remembered(data, "video index", lambda: _read_index(file))
    # FFmpeg sets up the decoder from a file with no packets. So it reads colours, rotation and the like as it
    # would in the file itself, and has no tables to parse and no frames to probe.
    with opened(index.description, "video") as (_, stream):
        _prepare(stream, limits)
        if isinstance(index.frames, Listing):
            return job(_Indexed(file, index, stream, index.frames))
        return job(_Parted(file, index, stream, index.frames))


def _read_index(file: Pieces) -> Index:
    head = file.read(0, 8, _HEAD_BYTES - 8)
    if head.startswith(MATROSKA):
        return matroska.read_index(file)
    if head[4:] in MP4_BOXES:
        return mp4.read_index(file)
    raise NoIndex("it is not an MP4, MOV, Matroska or WebM file")


class _Lazy(Video):
    """A video whose packets are fetched when they are needed."""

    def __init__(self, file: Pieces, index: Index, stream: Any) -> None:
        self._file, self._index = file, index
        self._seeker = Seeker(file, stream.codec_context)
        self._aspect: Fraction | None = stream.sample_aspect_ratio  # the container's word, if it has one

    @abstractmethod
    def _listing(self, spans: Spans | None) -> Listing: ...

    def times(self, spans: Spans | None = None) -> Seconds:
        return self._listing(spans).times

    def pictures(self, times: Sequence[float]) -> Iterator[Picture]:
        listing, hidden = self._listing(()), None
        for frame, aspect in self._seeker.frames(listing, listing.numbers[np.searchsorted(listing.times, times)]):
            if hidden is None:
                hidden = border(self._index.description, frame.width, frame.height)
            frame.time_base = self._index.tick
            if self._aspect and aspect and aspect != self._aspect and self._first_aspect() != self._aspect:
                aspect = self._aspect  # The container overrules the codec, if the two differ at the start.
            yield Picture(frame, aspect or self._aspect or Fraction(1), hidden)

    def _first_aspect(self) -> Fraction | None:
        def decode_first() -> _Aspect:
            listing = self._listing([(0, 0)])
            with opened(self._index.description, "video") as (_, stream):
                return _Aspect(next(Seeker(self._file, stream.codec_context).frames(listing, listing.keys[:1])).aspect)

        return remembered(self._file.data, "video aspect", decode_first).ratio

    def every_picture(self) -> Iterator[Picture]:
        with opened(self._file.data, "video") as (file, stream):
            _prepare(stream, self._file.limits)
            track = _track(stream, self._index.description)
            yield from _decode(track, (packet for packet in file.demux(stream) if packet.size))


class _Aspect(NamedTuple):
    ratio: Fraction | None
    nbytes: int = 100


class _Indexed(_Lazy):
    """One whose header lists every packet."""

    def __init__(self, file: Pieces, index: Index, stream: Any, listing: Listing) -> None:
        super().__init__(file, index, stream)
        self._whole = listing

    @property
    def origin(self) -> float:
        return self._whole.origin * float(self._index.tick)

    def _listing(self, spans: Spans | None) -> Listing:
        return self._whole


class _Parted(_Lazy):
    """One whose index names only fragments or clusters."""

    is_listed = False

    def __init__(self, file: Pieces, index: Index, stream: Any, parts: Parts) -> None:
        super().__init__(file, index, stream)
        self._explorer = Explorer(file, index, parts)

    @property
    def last(self) -> float:
        return self._explorer.last()

    @property
    def origin(self) -> float:
        return self._explorer.origin * float(self._index.tick)

    def _listing(self, spans: Spans | None) -> Listing:
        return self._explorer.around([(0, math.inf)] if spans is None else spans)


class _Track(NamedTuple):
    stream: Any
    packets: list[Any]
    border: Border
    aspect: Fraction  # a pixel's width over its height, at the start
    overrides: bool  # whether that is the container's word against the codec's


class _Demuxed(Video):
    """A video in memory whose packets tell the frames' times."""

    def __init__(self, track: _Track, shown: Numbers) -> None:
        self._track, self._shown = track, shown

    @property
    def origin(self) -> float:
        return float(self._shown[0] * float(self._track.stream.time_base))

    def times(self, spans: Spans | None = None) -> Seconds:
        return np.asarray((self._shown - self._shown[0]) * float(self._track.stream.time_base))

    def pictures(self, times: Sequence[float]) -> Iterator[Picture]:
        packets = self._track.packets
        wanted = self._shown[np.searchsorted(self.times(), times)].tolist()
        keyframes = [number for number, packet in enumerate(packets) if packet.is_keyframe]
        # By time, not by position: a frame may follow a keyframe in the file and yet rest on the one before.
        entries = np.searchsorted([packets[number].pts for number in keyframes], wanted, side="right") - 1
        source: Iterator[Picture] = iter(())
        reached = -np.inf
        # Packets that come from an AVI may bear times in the order of decoding. Then a frame comes out before its turn.
        is_doubtful = self._track.stream.codec_context.name in ("h264", "hevc") and all(
            one.pts < other.pts for one, other in itertools.pairwise(packets)
        )
        for time, entry in zip(wanted, entries.tolist()):
            if packets[keyframes[entry]].pts > reached:
                source = decode_track(self._track, keyframes[entry])
                if is_doubtful:
                    source = _in_turn(source, packets[keyframes[entry] :])
            while reached < time:
                picture = next(source, None)
                if picture is None or picture.frame.pts is None or picture.frame.pts > time:
                    raise FalseGuide
                reached = picture.frame.pts
                if reached == time:
                    yield picture

    def every_picture(self) -> Iterator[Picture]:
        return decode_track(self._track)


def _in_turn(pictures: Iterator[Picture], packets: list[Any]) -> Iterator[Picture]:
    for picture, packet in zip(pictures, (packet for packet in packets if not packet.is_discard)):
        if picture.frame.pts != packet.pts:
            raise FalseGuide
        yield picture


class _Swept(Video):
    """A video in memory that is decoded twice, first for its frames' times: keeping all would take gigabytes."""

    def __init__(self, track: _Track) -> None:
        self._track = track
        self._found: Seconds | None = None

    @property
    def _clock(self) -> Seconds:
        # Not a `cached_property`: before Python 3.12, one lets only one thread work at a time.
        if self._found is None:
            self._found = self._sweep()
        return self._found

    def _sweep(self) -> Seconds:
        times = [picture.frame.time for picture in decode_track(self._track)]
        if not times:
            raise DataError("The video has no frames.")
        if None in times:
            times = [number / float(self._track.stream.guessed_rate or 25) for number in range(len(times))]
        return np.sort(times)

    @property
    def origin(self) -> float:
        return float(self._clock[0])

    def times(self, spans: Spans | None = None) -> Seconds:
        times: Seconds = self._clock - self._clock[0]
        if not np.diff(times).all():
            for number in range(1, len(times)):
                times[number] = max(times[number], np.nextafter(times[number - 1], np.inf))
        return times

    def pictures(self, times: Sequence[float]) -> Iterator[Picture]:
        chosen = set(np.searchsorted(self.times(), times).tolist())
        needed = itertools.islice(decode_track(self._track), max(chosen, default=-1) + 1)
        return (picture for number, picture in enumerate(needed) if number in chosen)

    def every_picture(self) -> Iterator[Picture]:
        return decode_track(self._track)


@contextmanager
def open_track(data: bytes, limits: Limits) -> Iterator[_Track]:
    """The first video stream and its packets. Listing them costs little, and gives exact frame times."""
    with opened(data, "video") as (file, stream):
        _prepare(stream, limits)
        check_matroska(data)
        track = _track(stream, data)
        yield track._replace(packets=[packet for packet in file.demux(stream) if packet.size])


def _prepare(stream: Any, limits: Limits) -> None:
    limits.check("image_pixels", stream.width * stream.height, "A frame's pixels")
    # Without this flag, FFmpeg leaves some of the codec's own left border on, to keep rows aligned in memory.
    stream.codec_context.flags |= require("av.codec.context", "video").Flags.unaligned


def _track(stream: Any, header: bytes) -> _Track:
    aspect = stream.sample_aspect_ratio
    overrides = aspect != stream.codec_context.sample_aspect_ratio
    return _Track(stream, [], border(header, stream.width, stream.height), aspect or Fraction(1), overrides)


def timeline(stream: Any, packets: list[Any]) -> Numbers | None:
    """The frames' timestamps in the order of showing, if the packets tell them."""
    codec = stream.codec_context
    # VP8 has packets that show nothing, and AVI stamps frames in the order of decoding.
    if codec.name == "vp8" or (stream.container.format.name == "avi" and codec.has_b_frames):
        return None
    if not packets or not packets[0].is_keyframe or any(packet.pts is None for packet in packets):
        return None
    shown = np.sort(np.array([packet.pts for packet in packets if not packet.is_discard], np.int64))
    return shown if len(shown) and shown[0] >= packets[0].pts and np.diff(shown).all() else None


def decode_track(track: _Track, first: int = 0) -> Iterator[Picture]:
    """The pictures from packet number `first` on."""
    return _decode(track, track.packets[first:])


def _decode(track: _Track, packets: Iterable[Any]) -> Iterator[Picture]:
    stream, codec = track.stream, track.stream.codec_context
    codec.flush_buffers()
    # The shape of a pixel may change midway. The codec tells it for the last packet, whose frame comes out later.
    aspects = {}
    for packet in itertools.chain(packets, [None]):
        decoded = codec.decode(packet)
        if packet is not None and not track.overrides:
            aspects[packet.pts] = codec.sample_aspect_ratio
        for frame in decoded:
            frame.time_base = stream.time_base
            yield Picture(frame, aspects.get(frame.pts) or track.aspect, track.border)
