"""Audio fields: wav, flac, mp3, ogg and opus. Needs the extra `audio`."""

from __future__ import annotations

import io
import itertools
import operator
import re
import zlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardline.sources.codecs.arrays import as_array
from shardline.sources.codecs.decoder import Decoder
from shardline.sources.errors import DataError, UsageError
from shardline.sources.extras import require
from shardline.sources.limits import Limits

__all__ = ["Audio", "waveform"]

_BLOCK = 1 << 16
_UNKNOWN_LENGTH = 1 << 62
_PIPED_WAV = 0x7FFF0000  # A program that writes to a pipe declares a length past this.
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
        samples, rate = _read(data, limits)
        if self.mono:
            samples = samples.mean(axis=1, dtype=np.float32)
        if self.sample_rate not in (None, rate):
            wanted = self.sample_rate or rate
            limits.check("field_bytes", int(samples.nbytes * wanted / rate), "The sound, resampled")
            samples, rate = require("soxr", "audio").resample(samples, rate, wanted), wanted
        if self.seconds is not None:
            fitted = np.zeros((round(self.seconds * rate), *samples.shape[1:]), np.float32)
            fitted[: len(samples)] = samples[: len(fitted)]
            samples = fitted
        return Audio(np.ascontiguousarray(samples.T), rate)


def _read(data: bytes, limits: Limits) -> tuple[NDArray[np.float32], int]:
    """The samples as (time, channels), and their rate."""
    soundfile = require("soundfile", "audio")
    try:
        with soundfile.SoundFile(io.BytesIO(data)) as file:
            if _is_cut(data, file):
                raise DataError(f"The {file.format} file is cut short.")
            limits.check("field_bytes", file.frames * file.channels * 4, "The sound, decoded")
            samples = file.read(dtype="float32", always_2d=True)
            # The length of an MP3 may be an estimate.
            if len(samples) < file.frames and file.format != "MP3":
                raise DataError(f"The sound ends after {len(samples):,} of its {file.frames:,} samples.")
            return samples, file.samplerate
    except soundfile.LibsndfileError as error:
        raise DataError(
            f"Not a whole wav, flac, mp3 or ogg file: {error.error_string} It starts {data[:12]!r}."
        ) from None


def _is_cut(data: bytes, file: Any) -> bool:
    """libsndfile reads what there is of a cut file, and at most logs it."""
    if file.frames > _UNKNOWN_LENGTH:
        raise DataError(f"The {file.format} file gives no length: it is cut short, or was written to a pipe.")
    if file.format == "OGG":
        return _ogg_pages(data)[-1] > len(data)
    if file.format == "MP3":
        return len(data) < _stated_mp3_bytes(data)
    sizes = re.search(r"^data : (\d+) \(should be (\d+)\)", file.extra_info, re.MULTILINE)
    return sizes is not None and int(sizes[2]) < int(sizes[1]) < _PIPED_WAV


def _stated_mp3_bytes(data: bytes) -> int:
    """The size in the Xing header, which most encoders put in the first frame, or else 0."""
    tag = sum(byte << shift for byte, shift in zip(data[6:10], (21, 14, 7, 0))) + 10 if data[:3] == b"ID3" else 0
    found = re.search(rb"(?s)(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f]....(....)", data[tag : tag + 64])
    return int.from_bytes(found[1], "big") if found else 0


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


def _ogg_pages(data: bytes | bytearray) -> list[int]:
    """Where each page starts, and then where the last one should end."""
    edges = [0]
    while data.startswith(b"OggS", start := edges[-1]):
        table = start + 27
        segments = sum(data[table - 1 : table])
        edges.append(table + segments + sum(data[table : table + segments]))
    return edges


def _clear_serial_number(data: bytearray) -> None:
    """libsndfile draws an Ogg stream's serial number from the clock."""
    edges = _ogg_pages(data)
    for start, stop in itertools.pairwise(edges):
        data[start + 14 : start + 18] = data[start + 22 : start + 26] = bytes(4)
        # Ogg's checksum is zlib's with the bits in the other order, and with no inversions.
        checksum = zlib.crc32(data[start:stop].translate(_MIRRORED_BITS), 0xFFFFFFFF) ^ 0xFFFFFFFF
        data[start + 22 : start + 26] = checksum.to_bytes(4, "big").translate(_MIRRORED_BITS)
