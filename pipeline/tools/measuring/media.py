"""The size of an image, and the length of a sound or a video, as the decoders see them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from shardline.sources import image
from shardline.sources.codecs import as_decoder
from shardline.sources.errors import DataError
from shardline.sources.limits import Limits
from shardline.sources.loose.naming import IMAGE_EXTENSIONS
from shardline.sources.media import sound, tracks
from shardline.sources.media.ffmpeg import opened
from shardline.stages.samples import find_field

_VIDEOS = frozenset({"mp4", "m4v", "mov", "mkv", "webm", "avi"})
_SOUNDS = frozenset({"wav", "flac", "mp3", "ogg", "opus", "m4a", "aac", "wma", "mka", "aiff", "aif"})
_EXTENSIONS = {"size": IMAGE_EXTENSIONS | {"avif", "heic", "jp2", "jxl"}, "duration": _SOUNDS | _VIDEOS}
_NOUNS = {"size": "an image", "duration": "a sound or a video"}


def _extension(field: str) -> str:
    return field.lower().removesuffix(".gz").rpartition(".")[2]


def suits(option: str, field: str) -> bool:
    """Whether the field's extension makes it one for `option`, which is "size" or "duration"."""
    return _extension(field) in _EXTENSIONS[option]


def named_field(sample: Mapping[str, Any], alternatives: str) -> str:
    """The first of these fields that the sample has. Its others may not have been read, so the error lists none."""
    if (name := alternatives if alternatives in sample else find_field(sample, alternatives)) is None:
        raise DataError(
            f"it has no field {alternatives!r}. Where samples differ, name each field, as in '{alternatives};OTHER'"
        )
    return name


def choose_field(sample: Mapping[str, Any], option: str, choice: bool | str) -> str:
    """The field that `choice` names, or else the only one that suits `option`."""
    if isinstance(choice, str):
        return named_field(sample, choice)
    found = [field for field in sample if suits(option, field)]
    if not found:
        raise DataError(f"no field has the extension of {_NOUNS[option]}. Name one with {option}= (--{option})")
    if len(found) > 1:
        raise DataError(
            f"each of the fields {', '.join(found)} is {_NOUNS[option]}. Name one with {option}= (--{option})"
        )
    return found[0]


def unzipped(field: str, data: bytes) -> bytes:
    """The field's bytes, decompressed if its name ends in `.gz`."""
    return bytes(as_decoder(field, bytes)(data)) if field.lower().endswith(".gz") else data


def size(field: str, data: bytes) -> dict[str, Any]:
    width, height = image.size(unzipped(field, data))
    return {"width": width, "height": height}


def duration(field: str, data: bytes) -> dict[str, Any]:
    data = unzipped(field, data)
    if _extension(field) not in _VIDEOS:
        return _of_sound(data)
    try:
        return _of_video(data)
    except DataError:
        if _is_sound_alone(data):
            return _of_sound(data)
        raise


def _is_sound_alone(data: bytes) -> bool:
    try:
        with opened(data, "audio") as (file, _):
            return not file.streams.video
    except DataError:
        return False


def _of_sound(data: bytes) -> dict[str, Any]:
    samples, rate = sound.read(data, Limits())  # all of it, since a header's length may be an estimate or false
    return {"duration": len(samples) / rate, "frames": len(samples), "sample_rate": rate}


def _of_video(data: bytes) -> dict[str, Any]:
    """Frames are counted as `sl.video.clip` counts them: by packets, or by decoding where packets do not tell."""
    with tracks.open_track(data, Limits()) as track:
        stream = track.stream
        shown = tracks.timeline(stream, track.packets)
        stamps = [picture.frame.pts for picture in tracks.decode_track(track)] if shown is None else shown.tolist()
        if not stamps:
            raise DataError("The video has no frames.")
        if len(stamps) == 1 or None in stamps:
            seconds = len(stamps) / (stream.guessed_rate or 25)
        else:  # The last frame is taken to last as long as the average one.
            seconds = int(np.ptp(stamps)) * stream.time_base * len(stamps) / (len(stamps) - 1)
    return {"duration": float(seconds), "frames": len(stamps)}
