"""Parts of a WAV, RF64 or Wave64 file, whose samples all have one size."""

from __future__ import annotations

import struct

import numpy as np

from shardline.sources.limits import Limits
from shardline.sources.media import _lossless, sound
from shardline.sources.media.excerpts.index import Irregular, Samples
from shardline.sources.media.lengths import wav_parts
from shardline.sources.media.sparse import Sparse
from shardline.sources.storage.lazy import Encoded, read_range

_FORMAT = struct.Struct("<HHIIHH")
_INTEGERS, _EXTENSIBLE = 1, 0xFFFE
_WIDTHS = {_INTEGERS: (8, 16, 24, 32), 3: (32, 64), 6: (8,), 7: (8,)}  # then floats, A-law and mu-law


class WavIndex:
    """See `Index`."""

    nbytes = 512

    def __init__(self, file: Sparse) -> None:
        if (parts := wav_parts(file)) is None:
            raise Irregular("it is not one plain WAV file")
        description, self._start, stop = parts
        encoding, self.channels, self.rate, _, self._size, width = _FORMAT.unpack_from(description.ljust(16, b"\0"))
        if encoding == _EXTENSIBLE:
            encoding = int.from_bytes(description[24:28], "little")
        is_plain = width in _WIDTHS.get(encoding, ()) and 0 < 8 * self._size == self.channels * width
        if not is_plain or not 0 < self.rate < 1 << 31 or self.channels > 1024:
            raise Irregular("its samples are compressed or packed")
        self._is_short = (encoding, width) == (_INTEGERS, 16)
        self._format = _FORMAT.pack(encoding, self.channels, self.rate, 0, self._size, width)
        self.length: int = (stop - self._start) // self._size

    def read(self, data: Encoded, first: int, stop: int, limits: Limits) -> Samples:
        raw = read_range(data, self._start + first * self._size, self._start + stop * self._size)
        if self._is_short:
            _lossless.pcm(memoryview(raw), samples := np.empty((stop - first, self.channels), np.float32))
            return samples
        if len(raw) >> 31:
            raise Irregular("the segment is too long")
        header = struct.pack("<4sI8sI16s4sI", b"RIFF", 36 + len(raw), b"WAVEfmt ", 16, self._format, b"data", len(raw))
        return sound.read(header + raw, limits)[0]
