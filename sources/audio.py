"""Audio fields: wav, flac, mp3, ogg, opus, m4a and others. Needs the extra `audio`."""

from __future__ import annotations

import io
import operator
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardline.sources.codecs.arrays import as_array
from shardline.sources.codecs.decoder import Decoder
from shardline.sources.codecs.stacks import Room
from shardline.sources.errors import UsageError
from shardline.sources.extras import require
from shardline.sources.hashing import Seeds
from shardline.sources.limits import Limits
from shardline.sources.media.ffmpeg import opened
from shardline.sources.media.lengths import ogg_pages
from shardline.sources.media.lossless import read_plain
from shardline.sources.media.sound import read
from shardline.sources.storage.lazy import Encoded, read_range, size_of

__all__ = ["Audio", "waveform"]

_BLOCK = 1 << 16
_LOSSY = {"mp3": ("MP3", "MPEG_LAYER_III"), "ogg": ("OGG", "VORBIS"), "opus": ("OGG", "OPUS")}
_MIRRORED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


class Audio(NamedTuple):
    """A decoded sound. It unpacks as `samples, sample_rate`, and the writer takes such a pair.

    Attributes:
        samples: `float32`, with full scale at 1: (channels, time), or (time,) with `mono=True`.
        sample_rate: Samples a second.
    """

    samples: NDArray[np.float32]
    sample_rate: int


def waveform(sample_rate: int | None = None, mono: bool = False, *, seconds: float | None = None) -> Decoder:
    """Decode a sound to an `Audio` pair, `(samples, sample_rate)`. The format is told by content.

    It reads wav, flac, mp3, ogg, opus, m4a, aac, wma, mka, aiff and others, and the first sound track of a video.

    Args:
        sample_rate: Resample to this rate. None keeps each file's own.
        mono: Average the channels, and drop their axis.
        seconds: Cut the end, or pad it with silence, to this length, so that sounds stack into a batch.

    Example:
        >>> sl.audio.waveform(16_000, mono=True)
        Waveform(sample_rate=16000, mono=True, seconds=None)
    """
    for name, value in (("sample_rate", sample_rate), ("seconds", seconds)):
        if value is not None and not value > 0:
            raise UsageError(f"{name} must be positive or None, not {value!r}.")
    return Waveform(sample_rate, mono, seconds)


@dataclass(frozen=True)
class Waveform(Decoder):
    sample_rate: int | None
    mono: bool
    seconds: float | None

    def decode(self, data: bytes, seed: int, limits: Limits) -> Audio:
        return self._finished(*(read_plain(data, limits) or read(data, limits)), limits)

    def decode_all(self, fields: Sequence[bytes], seeds: Seeds, limits: Limits, room: Room) -> list[Any]:
        room = room if self.seconds is None else Room()
        sounds = (
            read_plain(data, limits, partial(room.sound, n)) or read(data, limits) for n, data in enumerate(fields)
        )
        return [self._finished(*sound, limits) for sound in sounds]

    def between(self, data: Encoded, start: float, duration: float, limits: Limits) -> Audio:
        """The sound from `start` on the container's clock, on which a video's frames lie too. Gaps are silent."""
        whole = read_range(data, 0, size_of(data))
        with opened(whole, "audio") as (_, stream):
            start -= float((stream.start_time or 0) * stream.time_base)
        samples, rate = Waveform(self.sample_rate, self.mono, None).decode(whole, 0, limits)
        first, count = round(start * rate), round((self.seconds or duration) * rate)
        fitted = np.zeros((*samples.shape[:-1], count), np.float32)
        part = samples[..., max(first, 0) : max(first + count, 0)]
        fitted[..., max(-first, 0) :][..., : part.shape[-1]] = part
        return Audio(fitted, rate)

    def _finished(self, samples: NDArray[np.float32], rate: int, limits: Limits) -> Audio:
        if self.mono:
            # The sum's rounding depends on how the channels lie in memory.
            samples = samples[:, 0] if samples.shape[1] == 1 else np.ascontiguousarray(samples).mean(1, np.float32)
        if self.sample_rate not in (None, rate):
            wanted = self.sample_rate or rate
            limits.check("field_bytes", int(samples.nbytes * wanted / rate), "The sound, resampled")
            samples, rate = require("soxr", "audio").resample(samples, rate, wanted), wanted
        if self.seconds is not None:
            fitted = np.zeros((round(self.seconds * rate), *samples.shape[1:]), np.float32)
            fitted[: len(samples)] = samples[: len(fitted)]
            samples = fitted
        return Audio(np.ascontiguousarray(samples.T), rate)


def encode_audio(value: Any, extension: str) -> bytes:
    """Encode `(samples, sample_rate)`, with samples as in `Audio`, in floats or `int16`.

    A wav keeps them exactly. A flac keeps 16-bit values exactly, and rounds others to 24 bits.
    """
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError("it takes a pair, (samples, sample_rate)")
    samples, rate = np.atleast_2d(as_array(value[0])), operator.index(value[1])
    if samples.ndim != 2 or len(samples) > 64 or not (samples.dtype.kind == "f" or samples.dtype == np.int16):
        raise TypeError(
            f"samples must be floats or int16 of shape (channels, time), not {samples.dtype} {samples.shape}"
        )
    if extension in _LOSSY:
        container, subtype = _LOSSY[extension]
        samples = samples / 32768 if samples.dtype == np.int16 else samples
    else:
        samples, container = _narrowed(samples), extension.upper()
        subtype = "PCM_16" if samples.dtype == np.int16 else "FLOAT" if extension == "wav" else "PCM_24"
    samples = samples if samples.dtype == np.int16 else samples.astype(np.float32)
    buffer, soundfile = io.BytesIO(), require("soundfile", "audio")
    with soundfile.SoundFile(buffer, "w", rate, len(samples), subtype, format=container) as file:
        for start in range(0, samples.shape[1], _BLOCK):  # One long write overflows the Vorbis encoder's stack.
            file.write(samples[:, start : start + _BLOCK].T)
    data = bytearray(buffer.getvalue())
    if container == "OGG":
        _clear_serial_number(data)
    elif subtype == "FLOAT" and (peak := data.find(b"PEAK", 0, 100)) >= 0:
        data[peak + 12 : peak + 16] = bytes(4)  # the time of writing
    return bytes(data)


def _narrowed(samples: NDArray[Any]) -> NDArray[Any]:
    """`samples` as `int16`, if that loses nothing."""
    if samples.dtype == np.int16:
        return samples
    scaled = samples.astype(np.float64) * 32768
    exact = np.array_equal(scaled, np.clip(np.rint(scaled), -32768, 32767))
    return scaled.astype(np.int16) if exact else samples


def _clear_serial_number(data: bytearray) -> None:
    """libsndfile draws an Ogg stream's serial number from the clock."""
    for start, stop in ogg_pages(data):
        data[start + 14 : start + 18] = data[start + 22 : start + 26] = bytes(4)
        # Ogg's checksum is zlib's with the bits in the other order, and with no inversions.
        checksum = zlib.crc32(data[start:stop].translate(_MIRRORED_BITS), 0xFFFFFFFF) ^ 0xFFFFFFFF
        data[start + 22 : start + 26] = checksum.to_bytes(4, "big").translate(_MIRRORED_BITS)
