"""Parts of a sound, in any format. Where seeking might not match a whole decode, one is made."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from shardline.sources.errors import ShardlineWarning
from shardline.sources.extras import require
from shardline.sources.limits import Limits
from shardline.sources.media import sound
from shardline.sources.media.containers import MATROSKA, MP4_BOXES
from shardline.sources.media.excerpts.flac import FlacIndex
from shardline.sources.media.excerpts.index import Index, Irregular, Samples
from shardline.sources.media.excerpts.mp3 import Mp3Index
from shardline.sources.media.excerpts.ogg import OggIndex
from shardline.sources.media.excerpts.packets import PacketIndex
from shardline.sources.media.excerpts.soundtracks import demuxed, mp4_table
from shardline.sources.media.excerpts.wav import WavIndex
from shardline.sources.media.lossless import read_plain
from shardline.sources.media.mp3 import after_id3, starts_with_frames
from shardline.sources.media.sparse import END_BYTES, Sparse
from shardline.sources.storage.lazy import Encoded, expect_head, read_whole, remembered

T = TypeVar("T")

_WASTED_SECONDS = 60  # of sound that is decoded in vain, from which on a warning is due
_FILTER = 256  # samples of the lower rate, on each side, that a resampled one depends on
_RECODE = "To seek in it, run: ffmpeg -i IN OUT.flac"


class Recording:
    """A sound as `waveform` gives it: with its channels averaged if `mono`, and then resampled to `rate`."""

    def __init__(self, index: Index, read: Callable[[int, int], Samples], rate: int | None, mono: bool, limits: Limits):
        self._index, self._read, self._mono, self._limits = index, read, mono, limits
        self.rate = rate or index.rate
        self.length = int(index.length / (index.rate / self.rate) + 0.5)  # as the resampler rounds it

    def part(self, first: int, stop: int, count: int) -> Samples:
        """`count` samples from `first` on, as (channels, time) or (time,). From `stop` on, and outside, is silence."""
        shape = (count,) if self._mono else (self._index.channels, count)
        self._limits.check("field_bytes", 4 * count * self._index.channels, "The segment, decoded")
        low, high = max(first, 0), min(stop, first + count, self.length)
        if low >= high:
            return np.zeros(shape, np.float32)
        samples = self._resampled(low, high).T
        if high - low == count:
            return np.require(samples, requirements=["C", "W"]) if _fills(samples) else samples.copy()
        fitted = np.zeros(shape, np.float32)
        fitted[..., low - first : high - first] = samples
        return fitted

    def _resampled(self, first: int, stop: int) -> Samples:
        own, start, end = self._index.rate, first, stop
        if own != self.rate:
            # Start where a sample of both rates falls on one instant, and far enough out for the filter to settle.
            period, margin = own // math.gcd(own, self.rate), _FILTER * -(-own // self.rate)
            start = max(first * own // self.rate - margin, 0) // period * period
            end = min(stop * own // self.rate + margin, self._index.length)
        self._limits.check("field_bytes", 4 * (end - start) * self._index.channels, "The segment, decoded")
        samples = self._read(start, end)
        samples = sound.averaged(samples) if self._mono else samples
        if own == self.rate:
            return samples
        if end == self._index.length:  # Without silence after it, a length that ends in a half might be rounded down.
            samples = np.concatenate([samples, np.zeros((margin, *samples.shape[1:]), np.float32)])
        resampled: Samples = require("soxr", "audio").resample(samples, own, self.rate)
        return resampled[first - start * self.rate // own :][: stop - first]


def _fills(samples: Samples) -> bool:
    """Whether keeping this view holds on to little other memory."""
    return not isinstance(samples.base, np.ndarray) or samples.base.nbytes <= 1.1 * samples.nbytes


class Decoded:
    """An `Index` of samples that are all in memory."""

    def __init__(self, samples: Samples, rate: int) -> None:
        self.rate, (self.length, self.channels), self.nbytes = rate, samples.shape, samples.nbytes
        self._samples, self.used = samples, 0

    def read(self, data: Encoded, first: int, stop: int, limits: Limits) -> Samples:
        self.used += stop - first
        return self._samples[first:stop]


class _Refusal(NamedTuple):
    reason: str
    nbytes: int = 0


def with_recording(
    data: Encoded, limits: Limits, job: Callable[[Recording], T], rate: int | None, mono: bool, exact: bool
) -> T:
    """What `job` makes of the sound. It is called again, on a whole decode, if the file proves irregular."""

    def run(index: Index) -> T:
        return job(Recording(index, partial(_read, index, data, limits, exact), rate, mono, limits))

    expect_head(data, END_BYTES)
    index = remembered(data, "sound index", lambda: _index_or_refusal(data, limits))
    if not isinstance(index, _Refusal):
        try:
            return run(index)
        except Irregular as error:
            index = _Refusal(str(error))
    everything = read_whole(data, limits)
    result = run(whole := Decoded(*(read_plain(everything, limits) or sound.read(everything, limits))))
    if whole.length - whole.used > _WASTED_SECONDS * whole.rate:
        message = f"A sound is read and decoded whole for each segment, because {index.reason}. {_RECODE}"
        warnings.warn(message, ShardlineWarning, stacklevel=1)
    return result


def on_clock(
    data: Encoded, start: float, seconds: float, rate: int | None, mono: bool, limits: Limits
) -> tuple[Samples, int]:
    """The sound from `start` on the container's clock, as `Recording.part` gives it, and its rate."""

    def cut(index: Index, origin: int) -> tuple[Samples, int]:
        recording = Recording(index, partial(_read, index, data, limits, False), rate, mono, limits)
        first = round((start - origin / index.rate) * recording.rate)
        return recording.part(first, recording.length, round(seconds * recording.rate)), recording.rate

    if (table := mp4_table(data, limits)) and table.origin is not None:
        with suppress(Irregular):
            return cut(table, table.origin)
    margin = 0.05 if rate else 0.001
    samples, own, origin = demuxed(data, start - margin, start + seconds + margin, limits)
    # Silence in front brings the stretch to an instant on which a sample of both rates falls.
    filler = np.zeros((origin % (own // math.gcd(own, rate or own)), samples.shape[1]), np.float32)
    return cut(Decoded(np.concatenate([filler, samples]), own), origin - len(filler))


def _read(index: Index, data: Encoded, limits: Limits, exact: bool, first: int, stop: int) -> Samples:
    if not exact or not isinstance(index, PacketIndex):
        return index.read(data, first, stop, limits)
    samples, is_from_start = index.read_exactly(data, first, stop)
    if is_from_start and first > _WASTED_SECONDS * index.rate:
        message = (
            "A sound is decoded from its start for each segment, because its codec fills some bands with noise that "
            "depends on all that went before. Pass exact=False to seek, and get other noise of the same strength."
        )
        warnings.warn(message, ShardlineWarning, stacklevel=1)
    return samples


def _index_or_refusal(data: Encoded, limits: Limits) -> Index | _Refusal:
    try:
        return _index(Sparse(data), limits)
    except Irregular as error:
        return _Refusal(str(error))


def _index(file: Sparse, limits: Limits) -> Index:
    start = after_id3(file)
    if file.startswith((b"RIFF", b"RF64", b"riff")):
        return WavIndex(file)
    if file.startswith((b"fLaC\0\0\0\x22", b"fLaC\x80\0\0\x22"), start):
        return FlacIndex(file, start, limits)
    if file.startswith(b"OggS"):
        return OggIndex(file, limits)
    if start < len(file) and starts_with_frames(file, start):
        return Mp3Index(file, start, limits)
    is_mp4 = file[4:8] in MP4_BOXES
    if is_mp4 and (table := mp4_table(file.data, limits)):
        return table
    if is_mp4 or file.startswith(MATROSKA) or file.startswith((b"\xff\xf1", b"\xff\xf9"), start):
        return PacketIndex.from_scan(read_whole(file.data, limits))
    raise Irregular("we do not seek in its format")
