"""Audio fields: wav, flac, mp3, ogg, opus, m4a and others. Needs the extra `audio`."""

from __future__ import annotations

import io
import math
import numbers
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardline.sources.codecs.arrays import as_array
from shardline.sources.codecs.decoder import Decoder
from shardline.sources.codecs.parameters import field_bound, field_seconds, unfilled
from shardline.sources.codecs.stacks import Room
from shardline.sources.errors import DataError, UsageError
from shardline.sources.extras import require
from shardline.sources.hashing import Seeds, derive
from shardline.sources.limits import Limits
from shardline.sources.media.excerpts.recordings import Recording, on_clock, with_recording
from shardline.sources.media.lengths import ogg_checksum, ogg_pages
from shardline.sources.media.lossless import read_plain
from shardline.sources.media.sound import averaged, read
from shardline.sources.storage.lazy import Encoded

__all__ = ["Audio", "segment", "waveform"]

_BLOCK = 1 << 16
_LOSSY = {"mp3": ("MP3", "MPEG_LAYER_III"), "ogg": ("OGG", "VORBIS"), "opus": ("OGG", "OPUS")}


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


def segment(
    duration: float | str | None = None,
    *,
    offset: float | str = "random",
    end: float | str | None = None,
    within: tuple[float | str, float | str] | None = None,
    sample_rate: int | None = None,
    mono: bool = False,
    pad: bool = True,
    exact: bool = True,
) -> Decoder:
    """Decode a part of a sound to an `Audio` pair, by seeking. It equals the same slice of what `waveform` gives.

    Times are seconds, rounded to the nearest sample of the result. A string in their place names a field of the
    sample, such as "start" or "json.start". Of a lazy field, only the header and the part are fetched.

    Args:
        duration: The length. With neither this nor `end`, the segment reaches to the end.
        offset: The start. "random" draws from the sample's seed, among the starts at which the segment fits.
            An offset past the end is an error.
        end: In place of `duration`, where the segment stops.
        within: A start and an end, to take only that span of the sound. `offset` and `end` count from its start.
        sample_rate: Resample to this rate. None keeps each file's own.
        mono: Average the channels, and drop their axis.
        pad: Where the sound or the span ends before the segment does, add silence. If false, that is an error.
        exact: AAC and AC-3 may fill some bands with noise that depends on all that went before. If true, such a
            sound is decoded from its start. If false, it is sought, and those bands get other noise.

    Example:
        >>> sl.audio.segment(10, within=("start", "end"), sample_rate=16_000, mono=True).is_random
        True
    """
    if within is not None and not (isinstance(within, tuple | list) and len(within) == 2):
        raise UsageError(f"within must be a start and an end, as seconds or fields' names, not {within!r}.")
    if duration is not None and end is not None:
        raise UsageError(f"Pass a duration or an end, not duration={duration!r} and end={end!r}.")
    if sample_rate is not None and not (isinstance(sample_rate, numbers.Integral) and sample_rate > 0):
        raise UsageError(f"sample_rate must be a whole number from 1 up or None, not {sample_rate!r}.")
    if offset == "random" and duration is None:
        if end is not None or within is None:
            raise UsageError("A segment at a random offset needs a duration. Pass one, or offset=, or within=.")
        offset = 0
    if offset is None:
        raise UsageError("offset must be 'random', seconds or a field's name, not None.")
    start, stop = within or (None, None)
    times = _Times(None if offset == "random" else offset, duration, end, start, stop)
    if problem := times.problem():
        raise UsageError(f"{problem}.")
    return Segment(times, sample_rate and int(sample_rate), mono, pad, exact)


class _Times(NamedTuple):
    """Each is seconds, a field's name, or None."""

    offset: Any
    duration: Any
    end: Any
    span_start: Any
    span_end: Any

    def problem(self) -> str | None:
        known = {name: value for name, value in self._asdict().items() if not isinstance(value, str | None)}
        for name, value in known.items():
            if not (isinstance(value, numbers.Real) and 0 <= float(value) < 1e12):
                return f"A segment's {name.replace('_', ' ')} must be seconds from 0 up, not {value!r}"
        if known.get("duration") == 0:
            return "A segment's duration must be more than 0"
        for what, first, last in (("segment", "offset", "end"), ("span", "span_start", "span_end")):
            if known.get(last, math.inf) <= known.get(first, 0):
                return f"A {what} must end after it starts, not at {known[last]} s"
        return None


@dataclass(frozen=True)
class Segment(Decoder):
    times: _Times
    sample_rate: int | None
    mono: bool
    pad: bool
    exact: bool

    @property
    def is_random(self) -> bool:
        return self.times.offset is None

    @property
    def reads_ranges(self) -> bool:
        return True

    @property
    def reads_fields(self) -> bool:
        return any(isinstance(time, str) for time in self.times)

    def given(self, sample: Mapping[str, Any]) -> Decoder:
        own = [float(field_seconds(sample, time)) if isinstance(time, str) else time for time in self.times[:3]]
        span = [field_bound(sample, time) if isinstance(time, str) else time for time in self.times[3:]]
        times = _Times(*own, *span)
        if problem := times.problem():
            raise DataError(f"{problem}. Check the fields {[time for time in self.times if isinstance(time, str)]}.")
        return replace(self, times=times)

    def decode(self, data: Encoded, seed: int, limits: Limits) -> Audio:
        for time in self.times:
            if isinstance(time, str):
                raise unfilled(time)
        return with_recording(data, limits, partial(self._cut, seed), self.sample_rate, self.mono, self.exact)

    def _cut(self, seed: int, sound: Recording) -> Audio:
        rate, (offset, duration, end, start, stop) = sound.rate, self.times
        start = start or 0
        low, high = _sample_at(start, rate), sound.length if stop is None else _sample_at(stop, rate)
        if stop is not None and duration is not None and start + (offset or 0) + duration <= stop + 0.001 / rate:
            # What fits in seconds fits in samples, however its start and its length are rounded.
            high = max(high, _sample_at(start + (offset or 0), rate) + round(duration * rate))
        high = min(high, sound.length)
        ending = f"the {'sound' if high == sound.length else 'span'} ends at {high / rate:.3f} s"
        if offset is None:
            first = low + derive(seed) % max(high - low - round(duration * rate) + 1, 1)
        else:
            first = _sample_at(start + offset, rate)
        if first >= high and first:
            raise DataError(f"The segment starts at {first / rate:.3f} s, but {ending}. Are the times seconds?")
        if duration is not None:
            count = round(duration * rate)
        elif end is not None or stop is not None:
            count = _sample_at(stop if end is None else start + end, rate) - first
        else:
            count = high - first
        if first + count > high and not self.pad:
            raise DataError(f"The segment ends at {(first + count) / rate:.3f} s, but {ending}. Pass pad=True.")
        return Audio(sound.part(first, high, count), rate)


def _sample_at(seconds: float, rate: int) -> int:
    """The nearest sample. A half always goes up, float error or not, so that spans of one length have one size."""
    return math.floor(float(seconds) * rate + 0.5001)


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
        return Audio(*on_clock(data, start, self.seconds or duration, self.sample_rate, self.mono, limits))

    def _finished(self, samples: NDArray[np.float32], rate: int, limits: Limits) -> Audio:
        if self.mono:
            samples = averaged(samples)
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
        data[start + 14 : start + 18] = bytes(4)
        data[start + 22 : start + 26] = ogg_checksum(data[start:stop])
