"""Video fields: mp4, mov, mkv, webm and avi. Needs the extra `video`.

Frames are RGB, stacked in a `uint8` array of shape (frames, height, width, 3). They are cropped, stretched to square
pixels, turned and mirrored as the file tells a player to.
"""

from __future__ import annotations

import io
import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardline.sources.codecs.arrays import as_array
from shardline.sources.codecs.decoder import Decoder
from shardline.sources.errors import DataError, UsageError
from shardline.sources.extras import require
from shardline.sources.hashing import Numbers, derive
from shardline.sources.limits import Limits
from shardline.sources.media.containers import Border, border
from shardline.sources.media.display import Converter, Picture, Pixels
from shardline.sources.media.ffmpeg import load, opened

__all__ = ["clip", "frames"]

Size = int | tuple[int, int] | None

_CONTAINERS = {"m4v": "mp4", "mkv": "matroska"}


def frames(stride: int = 1, *, size: Size = None) -> Decoder:
    """Decode a whole video, up to `Limits.field_bytes` of pixels.

    Args:
        stride: Keep every `stride`-th frame.
        size: A side, or (height, width). Frames are scaled to cover it, then cropped about the centre.
    """
    _check_positive(stride=stride)
    return Frames(stride, _as_shape(size))


def clip(
    frames: int = 8,
    *,
    stride: int = 1,
    fps: float | None = None,
    start: Literal["random", "center"] | float = "random",
    size: Size = None,
    pad: bool = True,
) -> Decoder:
    """Decode a few frames, from the keyframe before them. They equal those of a whole decode.

    A video whose packets do not tell the frames' times (VP8, AVI with B-frames) is decoded whole.

    Args:
        frames: How many.
        stride: Take every `stride`-th frame.
        fps: In place of `stride`, take the frames nearest to this many instants a second.
        start: "random" draws from the sample's seed, among the starts at which the clip fits. A number is
            seconds from the first frame, and is an error past the last.
        size: A side, or (height, width). Frames are scaled to cover it, then cropped about the centre.
        pad: Where the video ends before the clip does, repeat its last frame. If false, that is an error.

    Example:
        >>> sl.video.clip(16, fps=4, size=224).size
        (224, 224)
    """
    _check_positive(frames=frames, stride=stride)
    if fps is not None and (stride != 1 or not fps > 0):
        raise UsageError(f"Pass a stride or a positive fps, not stride={stride} and fps={fps}.")
    if not (start in ("random", "center") if isinstance(start, str) else start >= 0):
        raise UsageError(f"start must be 'random', 'center' or seconds from 0 up, not {start!r}.")
    return Clip(frames, stride, fps, start, _as_shape(size), pad)


def _check_positive(**numbers: Any) -> None:
    for name, number in numbers.items():
        if not isinstance(number, int | np.integer) or number < 1:
            raise UsageError(f"{name} must be a whole number from 1 up, not {number!r}.")


def _as_shape(size: Size) -> tuple[int, int] | None:
    if size is None:
        return None
    height, width = size if isinstance(size, tuple | list) else (size, size)
    _check_positive(height=height, width=width)
    return height, width


class _Track(NamedTuple):
    stream: Any
    packets: list[Any]
    border: Border
    aspect: Fraction  # a pixel's width over its height, at the start
    overrides: bool  # whether that is the container's word against the codec's


@dataclass(frozen=True)
class Frames(Decoder):
    stride: int
    size: tuple[int, int] | None

    def decode(self, data: bytes, seed: int, limits: Limits) -> Pixels:
        with open_track(data, limits) as track:
            return _stack(itertools.islice(decode_track(track), 0, None, self.stride), self.size, limits)


@dataclass(frozen=True)
class Clip(Decoder):
    frames: int
    stride: int
    fps: float | None
    start: str | float
    size: tuple[int, int] | None
    pad: bool

    @property
    def is_random(self) -> bool:
        return self.start == "random"

    def decode(self, data: bytes, seed: int, limits: Limits) -> Pixels:
        with open_track(data, limits) as track:
            found = self._seek(track, seed) or self._sweep(track, seed)
            return _stack(found, self.size, limits)

    def _seek(self, track: _Track, seed: int) -> list[Picture] | None:
        """The clip's frames, or None if the packets' times prove a false guide."""
        stream, packets = track.stream, track.packets
        shown = timeline(stream, packets)
        if shown is None:
            return None
        chosen = self._choose((shown - shown[0]) * float(stream.time_base), seed)
        wanted = shown[chosen].tolist()
        keyframes = [number for number, packet in enumerate(packets) if packet.is_keyframe]
        # By time, not by position: a frame may follow a keyframe in the file and yet rest on the one before.
        entries = np.searchsorted([packets[number].pts for number in keyframes], wanted, side="right") - 1
        found: dict[int, Picture] = {}
        source: Iterator[Picture] = iter(())
        reached = -np.inf
        for time, entry in zip(wanted, entries.tolist()):
            if packets[keyframes[entry]].pts > reached:
                source = decode_track(track, keyframes[entry])
            while reached < time:
                picture = next(source, None)
                if picture is None or picture.frame.pts is None or picture.frame.pts > time:
                    return None
                reached = picture.frame.pts
                found[time] = picture
        return [found[time] for time in wanted]

    def _sweep(self, track: _Track, seed: int) -> list[Picture]:
        """The clip's frames by two passes, of which the first counts: keeping all would take gigabytes."""
        times = [picture.frame.time for picture in decode_track(track)]
        if not times:
            return []
        if None in times:
            times = [number / float(track.stream.guessed_rate or 25) for number in range(len(times))]
        chosen = self._choose(np.sort(times) - min(times), seed).tolist()
        needed = itertools.islice(decode_track(track), chosen[-1] + 1)
        found = {number: picture for number, picture in enumerate(needed) if number in chosen}
        return [found[number] for number in chosen]

    def _choose(self, times: NDArray[np.float64], seed: int) -> Numbers:
        """The clip's frame numbers, given every frame's time in seconds from the first."""
        count, steps = len(times), np.arange(self.frames)
        end = times[-1] + (times[-1] - times[-2] if count > 1 else 0) / 2 + 1e-6
        if self.fps is None:
            fitting = count - (self.frames - 1) * self.stride
        else:
            fitting = int(np.searchsorted(times, end - (self.frames - 1) / self.fps))
        borders = (times[1:] + times[:-1]) / 2
        if isinstance(self.start, str):
            starts = max(fitting, 1)
            first = derive(seed) % starts if self.start == "random" else (starts - 1) // 2
        elif self.start > end:
            raise DataError(f"The clip starts at {self.start} s, but the last frame is at {times[-1]:.3f} s.")
        else:
            first = int(np.searchsorted(borders, self.start))
        if first >= fitting and not self.pad:
            raise DataError(
                f"The video, of {count} frames, ends before the clip does. Pass pad=True to repeat the last."
            )
        if self.fps is None:
            return np.asarray(np.minimum(first + steps * self.stride, count - 1))
        return np.asarray(np.searchsorted(borders, times[first] + steps / self.fps))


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


def _stack(found: Iterable[Picture], size: tuple[int, int] | None, limits: Limits) -> Pixels:
    converter = Converter()
    images: list[Pixels] = []
    for picture in found:
        limits.check("image_pixels", picture.frame.width * picture.frame.height, "A frame's pixels")
        images.append(converter.show(picture, size, limits))
        if images[-1].shape != images[0].shape:
            raise DataError("The video changes its size midway. Pass size= to scale all frames alike.")
        limits.check("field_bytes", len(images) * images[0].nbytes, "The frames (sl.video.clip takes a few)")
    if not images:
        raise DataError("The video has no frames.")
    return np.stack(images, out=np.empty((len(images), *images[0].shape), np.uint8))


def encode_video(value: Any, extension: str) -> bytes:
    """Encode frames at 30 fps, or a pair `(frames, fps)`, with some loss: VP9 in webm, else H.264."""
    av = load("video")
    is_pair = isinstance(value, tuple) and len(value) == 2 and np.ndim(value[1]) == 0
    images, fps = (as_array(value[0]), float(value[1])) if is_pair else (as_array(value), 30)
    if images.dtype != np.uint8 or images.ndim != 4 or images.shape[3] != 3 or not images.size or fps <= 0:
        raise TypeError(
            "it takes uint8 of shape (frames, height, width, 3), alone or paired with a positive fps, "
            f"not {images.dtype} {images.shape} at {fps} fps"
        )
    buffer, container = io.BytesIO(), _CONTAINERS.get(extension, extension)
    with av.open(buffer, "w", container, container_options={"fflags": "+bitexact"}) as file:
        codec = "libvpx-vp9" if extension == "webm" else "libx264"
        options = {"crf": "18", "b": "0", "threads": "1", "g": "60"} | ({"bf": "0"} if extension == "avi" else {})
        stream = file.add_stream(codec, Fraction(fps).limit_denominator(1001), options=options)
        _, stream.height, stream.width, _ = images.shape
        stream.pix_fmt = "yuv444p" if stream.height % 2 or stream.width % 2 else "yuv420p"
        converter = Converter()  # The encoder's own would start a thread for each core.
        for image in images:
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "rgb24")
            file.mux(stream.encode(converter.reformat(frame, frame.width, frame.height, stream.pix_fmt)))
        file.mux(stream.encode(None))
    return buffer.getvalue()
