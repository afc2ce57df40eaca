"""Find and decode chosen frames of a video."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardline.sources.errors import DataError
from shardline.sources.extras import require
from shardline.sources.hashing import Numbers
from shardline.sources.limits import Limits
from shardline.sources.media.containers import Border, border
from shardline.sources.media.display import Picture
from shardline.sources.media.ffmpeg import opened
from shardline.sources.storage.lazy import Encoded, read_range, size_of

T = TypeVar("T")
Seconds = NDArray[np.float64]
Spans = Sequence[tuple[float, float]]


class FalseGuide(Exception):
    """The frames that came out of the decoder are not those that the packets promised."""


class Video(ABC):
    """The frames of a video, by their times in seconds from the first frame."""

    is_listed = True

    @property
    def last(self) -> float:
        return float(self.times()[-1])

    @property
    @abstractmethod
    def origin(self) -> float: ...

    @abstractmethod
    def times(self, spans: Spans | None = None) -> Seconds: ...

    @abstractmethod
    def pictures(self, times: Sequence[float]) -> Iterator[Picture]: ...

    @abstractmethod
    def every_picture(self) -> Iterator[Picture]: ...


def with_video(data: Encoded, limits: Limits, job: Callable[[Video], T]) -> T:
    """What `job` makes of the video. It is called again if the packets' times prove a false guide."""
    limits.check("member_bytes", size_of(data), "A video that is read whole")
    with open_track(read_range(data, 0, size_of(data)), limits) as track:
        if (shown := timeline(track.stream, track.packets)) is not None:
            try:
                return job(_Demuxed(track, shown))
            except FalseGuide:
                pass
        return job(_Swept(track))


class _Track(NamedTuple):
    stream: Any
    packets: list[Any]
    border: Border
    aspect: Fraction  # a pixel's width over its height, at the start
    overrides: bool  # whether that is the container's word against the codec's


class _Demuxed(Video):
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
        entries = np.searchsorted([packets[number].pts for number in keyframes], wanted, side="right") - 1
        source: Iterator[Picture] = iter(())
        reached = -np.inf
        for time, entry in zip(wanted, entries.tolist()):
            if packets[keyframes[entry]].pts > reached:
                source = decode_track(self._track, keyframes[entry])
            while reached < time:
                picture = next(source, None)
                if picture is None or picture.frame.pts is None or picture.frame.pts > time:
                    raise FalseGuide
                reached = picture.frame.pts
                if reached == time:
                    yield picture

    def every_picture(self) -> Iterator[Picture]:
        return decode_track(self._track)


class _Swept(Video):
    def __init__(self, track: _Track) -> None:
        self._track = track

    @cached_property
    def _clock(self) -> Seconds:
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
        limits.check("image_pixels", stream.width * stream.height, "A frame's pixels")
        # Without this flag, FFmpeg leaves some of the codec's own left border on, to keep rows aligned in memory.
        stream.codec_context.flags |= require("av.codec.context", "video").Flags.unaligned
        hidden = border(data, stream.width, stream.height)
        aspect = stream.sample_aspect_ratio
        overrides = aspect != stream.codec_context.sample_aspect_ratio
        packets = [packet for packet in file.demux(stream) if packet.size]
        yield _Track(stream, packets, hidden, aspect or Fraction(1), overrides)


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
    stream, codec = track.stream, track.stream.codec_context
    codec.flush_buffers()
    # The shape of a pixel may change midway. The codec tells it for the last packet, whose frame comes out later.
    aspects = {}
    for packet in [*track.packets[first:], None]:
        decoded = codec.decode(packet)
        if packet is not None and not track.overrides:
            aspects[packet.pts] = codec.sample_aspect_ratio
        for frame in decoded:
            frame.time_base = stream.time_base
            yield Picture(frame, aspects.get(frame.pts) or track.aspect, track.border)
