"""Video fields: mp4, mov, mkv, webm and avi. Needs the extra `video`.

Frames are RGB, stacked in a `uint8` array of shape (frames, height, width, 3). They are cropped, stretched to square
pixels, turned and mirrored as the file tells a player to. Times are seconds from the first frame.
"""

from __future__ import annotations

import io
import math
from collections.abc import Sequence
from fractions import Fraction
from numbers import Real
from typing import Any, Literal

import numpy as np

from shardline.sources.audio import Waveform
from shardline.sources.codecs.arrays import as_array
from shardline.sources.codecs.decoder import Decoder
from shardline.sources.errors import UsageError
from shardline.sources.media.clips import At, Bound, Clip, Frames, Spread
from shardline.sources.media.display import Converter
from shardline.sources.media.ffmpeg import load

__all__ = ["at", "clip", "frames", "spread"]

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
    within: tuple[Bound, Bound] | None = None,
    clips: int | None = None,
    crop: Decoder | None = None,
    times: bool = False,
    audio: Decoder | None = None,
) -> Decoder:
    """Decode a few frames, from the keyframe before them. They equal those of a whole decode.

    A video whose packets do not tell the frames' times (VP8, AVI with B-frames) is decoded whole.
    With `times` or `audio`, the value is a dict of "frames" and those.

    Args:
        frames: How many.
        stride: Take every `stride`-th frame.
        fps: In place of `stride`, take the frames nearest to this many instants a second.
        start: "random" draws from the sample's seed, among the starts at which the clip fits. A number is
            seconds from the first frame, or from the start of `within`, and is an error past the last.
        size: A side, or (height, width). Frames are scaled to cover it, then cropped about the centre.
        pad: Where the video ends before the clip does, repeat its last frame. If false, that is an error.
        within: Use only the frames from a start up to an end. Each is seconds, the name of a field, or None.
        clips: Take this many from one opening, along a new first axis: each drawn anew, or with
            `start="center"` evenly spaced from the first start to the last.
        crop: `sl.image.random_resized_crop`, `center_crop` or `resize`. All frames of a clip share one draw.
        times: Also give each frame's time.
        audio: Also give the clip's own sound, as this `sl.audio.waveform` decodes it.

    Example:
        >>> sl.video.clip(16, fps=4, size=224).size
        (224, 224)
    """
    _check_positive(frames=frames, stride=stride, clips=1 if clips is None else clips)
    if fps is not None and (stride != 1 or not fps > 0):
        raise UsageError(f"Pass a stride or a positive fps, not stride={stride} and fps={fps}.")
    if not (start in ("random", "center") if isinstance(start, str) else start >= 0):
        raise UsageError(
            f"start must be 'random', 'center' or seconds from 0 up, not {start!r}. "
            "To start where a field says, pass within=(its name, None) and start=0."
        )
    if (clips or 1) > 1 and not isinstance(start, str):
        raise UsageError(f"All {clips} clips would start at {start} s. Pass start='random' or 'center'.")
    return Clip(frames, stride, fps, start, pad, clips, within=_as_span(within), **_outputs(size, crop, times, audio))


def spread(
    frames: int = 8,
    *,
    random: bool = False,
    within: tuple[Bound, Bound] | None = None,
    size: Size = None,
    crop: Decoder | None = None,
    times: bool = False,
    audio: Decoder | None = None,
) -> Decoder:
    """Cut a video into parts of equal duration, and decode the middle frame of each.

    Args:
        frames: How many. A video that has fewer repeats some.
        random: Draw each frame from anywhere in its part, by the sample's seed.
        within, size, crop, times, audio: As in `clip`. The sound is that of all the parts.
    """
    _check_positive(frames=frames)
    return Spread(frames, bool(random), within=_as_span(within), **_outputs(size, crop, times, audio))


def at(
    seconds: Sequence[float] | float | str,
    *,
    tolerance: float | None = None,
    size: Size = None,
    crop: Decoder | None = None,
    times: bool = False,
    audio: Decoder | None = None,
) -> Decoder:
    """Decode the frame nearest to each of some times. A time outside the video is an error.

    Args:
        seconds: The times, in any order and with repeats, or the name of a field that holds them.
        tolerance: It is an error if the nearest frame is further away than this many seconds.
        size, crop, times, audio: As in `clip`. The sound starts at the earliest frame, and spans them all.
    """
    if tolerance is not None and not tolerance >= 0:
        raise UsageError(f"tolerance must be seconds from 0 up, or None, not {tolerance!r}.")
    wanted = seconds if isinstance(seconds, str) else tuple(np.atleast_1d(np.asarray(seconds, object)).tolist())
    if not isinstance(wanted, str) and not (wanted and all(map(_is_time, wanted))):
        raise UsageError(f"at() takes one or more seconds from 0 up, or the name of a field, not {seconds!r}.")
    return At(wanted, tolerance, **_outputs(size, crop, times, audio))


def _check_positive(**numbers: Any) -> None:
    for name, number in numbers.items():
        if not isinstance(number, int | np.integer) or number < 1:
            raise UsageError(f"{name} must be a whole number from 1 up, not {number!r}.")


def _is_time(value: Any) -> bool:
    return isinstance(value, Real) and 0 <= float(value) < math.inf


def _as_shape(size: Size) -> tuple[int, int] | None:
    if size is None:
        return None
    height, width = size if isinstance(size, tuple | list) else (size, size)
    _check_positive(height=height, width=width)
    return height, width


def _as_span(within: Any) -> tuple[Bound, Bound]:
    if within is None:
        return None, None
    is_pair = isinstance(within, tuple | list) and len(within) == 2
    if not is_pair or not all(bound is None or isinstance(bound, str) or _is_time(bound) for bound in within):
        raise UsageError(f"within must be (start, end), each seconds, a field's name or None, not {within!r}.")
    start, end = within
    if _is_time(end) and not isinstance(start, str) and end <= (start or 0):
        raise UsageError(f"within must end after it starts, which {within!r} does not.")
    return start, end


def _outputs(size: Size, crop: Any, times: bool, audio: Any) -> dict[str, Any]:
    if crop is not None and not hasattr(crop, "of_pixels"):
        raise UsageError(f"crop must be sl.image.random_resized_crop, center_crop or resize, not {crop!r}.")
    if audio is not None and type(audio) is not Waveform:
        raise UsageError(f"audio must be a decoder such as sl.audio.waveform(16_000, mono=True), not {audio!r}.")
    return {"size": _as_shape(size), "crop": crop, "times": bool(times), "audio": audio}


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
