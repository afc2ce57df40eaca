"""The quick way for the two formats that speech is kept in: FLAC, and WAV of 16 bits.

libsndfile reads memory through Python callbacks, which keeps threads waiting for the GIL. A file that is in any way
unusual or damaged is not taken here, and goes on to libsndfile.
"""

from __future__ import annotations

import struct
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from shardline.sources.limits import Limits
from shardline.sources.media import _lossless

Sound = tuple[NDArray[np.float32], int]
"""Samples as (time, channels), and their rate."""

Memory = Callable[[int], NDArray[np.float32]]
"""Gives room for so many samples."""

_PCM = struct.Struct("<4sIHHIIHH")


def _fresh(length: int) -> NDArray[np.float32]:
    return np.empty(length, np.float32)


def read_plain(data: bytes, limits: Limits, memory: Memory = _fresh) -> Sound | None:
    """The sound, if this is a regular file of either format."""
    if data.startswith(b"fLaC") and len(data) > 42:
        return _flac(data, limits, memory)
    is_wav = data.startswith(b"RIFF") and data[8:12] == b"WAVE" and len(data) > 44
    return _wav(data, limits, memory) if is_wav else None


def _flac(data: bytes, limits: Limits, memory: Memory) -> Sound | None:
    facts, at, is_last = int.from_bytes(data[18:26], "big"), 4, False
    rate, channels, width, length = facts >> 44, (facts >> 41 & 7) + 1, (facts >> 36 & 31) + 1, facts & (1 << 36) - 1
    if data[4] & 127 or not rate or not 0 < 4 * length * channels <= limits.field_bytes:
        return None
    while not is_last and at < len(data):
        at, is_last = at + 4 + int.from_bytes(data[at + 1 : at + 4], "big"), data[at] > 127
    samples = memory(channels * length).reshape(channels, length)
    return (samples.T, rate) if _lossless.flac(memoryview(data)[at:], rate, channels, width, samples) else None


def _wav(data: bytes, limits: Limits, memory: Memory) -> Sound | None:
    name, size, encoding, channels, rate, _, frame, width = _PCM.unpack_from(data, 12)
    if (name, encoding, width, frame) != (b"fmt ", 1, 16, 2 * channels) or size < 16 or not 0 < rate < 1 << 31:
        return None
    at = 12
    while at < len(data) and not data.startswith(b"data", at):
        at += 8 + (int.from_bytes(data[at + 4 : at + 8], "little") + 1) // 2 * 2
    size = int.from_bytes(data[at + 4 : at + 8], "little")
    if not 0 < channels <= 64 or at + 8 + size != len(data) or size % frame or not 0 < 2 * size <= limits.field_bytes:
        return None
    _lossless.pcm(memoryview(data)[at + 8 :], samples := memory(size // 2))
    return samples.reshape(-1, channels), rate
