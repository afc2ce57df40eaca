"""Read all of a sound: with libsndfile, which is the faster, or else with FFmpeg."""

from __future__ import annotations

import io
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline.sources.errors import DataError
from shardline.sources.extras import require
from shardline.sources.limits import Limits
from shardline.sources.media.ffmpeg import opened
from shardline.sources.media.lengths import check_matroska, ogg_understates, parts
from shardline.sources.media.lossless import Sound
from shardline.sources.media.mp3 import Mp3, after_id3, starts_with_frames

_UNKNOWN_LENGTH = 1 << 62
_CHECKED = ("flac", "tta", "wavpack")  # codecs whose checksums FFmpeg tests only when asked
_AC3 = b"\x0b\x77"


def read(data: bytes, limits: Limits) -> Sound:
    """The whole sound. Where its rate changes midway the first holds, and mono is copied to every channel."""
    pieces, size = [], 0
    for part in parts(data):
        for piece in _decode(part, limits):
            size += piece[0].nbytes
            limits.check("field_bytes", size, "The sound, decoded")
            pieces.append(piece)
    if len(pieces) == 1:
        return pieces[0]
    rate, channels = pieces[0][1], max(samples.shape[1] for samples, _ in pieces)
    if any(samples.shape[1] not in (1, channels) for samples, _ in pieces):
        raise DataError("The sound changes its number of channels midway. Encode it again with one layout.")
    length = sum(len(samples) * rate // own for samples, own in pieces)
    limits.check("field_bytes", length * channels * 4, "The sound, decoded")
    runs = []
    for own, group in itertools.groupby(pieces, lambda piece: piece[1]):
        run = np.concatenate([samples.repeat(channels // samples.shape[1], axis=1) for samples, _ in group])
        runs.append(run if own == rate else require("soxr", "audio").resample(run, own, rate))
    return runs[0] if len(runs) == 1 else np.concatenate(runs), rate


def _decode(data: bytes, limits: Limits) -> Iterator[Sound]:
    mp3 = Mp3(data) if starts_with_frames(data, after_id3(data)) else None
    soundfile, sound = require("soundfile", "audio"), None
    try:
        file = soundfile.SoundFile(io.BytesIO(data))
    except soundfile.LibsndfileError:
        pass
    else:
        with file:
            if file.subtype.startswith("MPEG") and mp3 is None:  # after other bytes, or inside a WAV
                mp3 = Mp3(data)
            if not (file.format == "OGG" and ogg_understates(data)):
                sound = with_libsndfile(file, limits)
    if mp3 and (sound is None or mp3.exceeds(len(sound[0]))):
        for run in mp3.runs() or [data]:
            yield from with_ffmpeg(run)
    elif sound is None:
        yield from with_ffmpeg(data)
    else:
        yield sound


def with_libsndfile(file: Any, limits: Limits, most: int = _UNKNOWN_LENGTH) -> Sound:
    """The samples of an open `SoundFile`, or the first `most` of an MP3's."""
    if file.frames > _UNKNOWN_LENGTH:
        raise DataError(f"The {file.format} file is cut short.")
    limits.check("field_bytes", min(file.frames, most) * file.channels * 4, "The sound, decoded")
    try:
        samples = file.read(min(file.frames, most), dtype="float32", always_2d=True)
    except require("soundfile", "audio").LibsndfileError as error:
        raise DataError(f"The {file.format} file is cut short or damaged: {error.error_string}") from None
    if len(samples) < file.frames and not file.subtype.startswith("MPEG"):  # An MP3's length may be an estimate.
        raise DataError(f"The sound ends after {len(samples):,} of its {file.frames:,} samples.")
    return samples, file.samplerate


def with_ffmpeg(data: bytes) -> Iterator[Sound]:
    """The sound, a frame at a time."""
    if data[-128:-125] == b"TAG" and data.startswith((_AC3, b"wvpk")):  # FFmpeg takes this tag for damage in these.
        data = data[:-128]
    with opened(data, "audio") as (file, stream):
        check_matroska(data)
        verify_checksums(stream.codec_context)
        is_empty, sizes = True, (0, 0)
        packers: dict[Any, Any] = {}
        for packet in file.demux(stream):
            check_packet(packet, stream)
            # FFmpeg hides the loss in a last AC-3 frame that is short. Whole ones differ by 2 bytes at most.
            if data.startswith(_AC3) and not packet.size and sizes[-1] < sizes[0] - 2:
                raise DataError("The AC-3 file is cut short.")
            sizes = (sizes[-1], packet.size)
            for frame in packet.decode():
                is_empty = False
                yield samples_of(frame, packers), frame.sample_rate
    if is_empty:
        raise DataError(f"The file has no sound. It starts {data[:12]!r}.")


def verify_checksums(codec: Any) -> None:
    """Have an FFmpeg decoder that is not open yet raise on a wrong checksum."""
    if codec.name in _CHECKED:
        codec.options = {"err_detect": "crccheck+explode"}


def check_packet(packet: Any, stream: Any) -> Any:
    """`packet`, unless a part of it is missing."""
    # Bare samples come in packets of any size, so a short one is no sign of a cut.
    if packet.is_corrupt and not stream.codec_context.name.startswith("pcm_"):
        raise DataError("The sound is cut short or damaged: a packet is incomplete.")
    return packet


def samples_of(frame: Any, packers: dict[Any, Any]) -> NDArray[np.float32]:
    """An FFmpeg frame as (time, channels). `packers` starts empty, and is passed again with each frame of a stream."""
    return _as_floats(_readable(frame, packers))


def averaged(samples: NDArray[np.float32]) -> NDArray[np.float32]:
    """The mean of the channels."""
    if samples.shape[1] <= 2:
        return samples[:, 0] if samples.shape[1] == 1 else (samples[:, 0] + samples[:, 1]) / np.float32(2)
    # The sum's rounding depends on how the channels lie in memory.
    return np.asarray(np.ascontiguousarray(samples).mean(1, np.float32))


def _readable(frame: Any, packers: dict[Any, Any]) -> Any:
    """`frame`, with its channels interleaved if it has eight planes or more: PyAV 17 crashes on reading those."""
    if not frame.format.is_planar or frame.layout.nb_channels < 8:
        return frame
    kind = frame.format.name, frame.layout.name, frame.sample_rate
    if kind not in packers:
        packers[kind] = require("av", "audio").AudioResampler(frame.format.packed.name)
    (packed,) = packers[kind].resample(frame)
    return packed


def _as_floats(frame: Any) -> NDArray[np.float32]:
    values = frame.to_ndarray()
    values = values.T if frame.format.is_planar else values.reshape(frame.samples, -1)
    samples: NDArray[np.float32] = values.astype(np.float32, copy=False)
    if values.dtype.kind == "f":
        return samples
    full_scale = np.float32(1 << frame.format.bits - 1)
    return (samples - full_scale if values.dtype.kind == "u" else samples) / full_scale
