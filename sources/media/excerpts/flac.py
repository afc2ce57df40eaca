"""Parts of a FLAC file. Only the frames that are needed are fetched and decoded."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from shardline.sources.errors import DataError, LimitError
from shardline.sources.limits import Limits
from shardline.sources.media import _lossless, sound
from shardline.sources.media.excerpts.index import Irregular, Samples
from shardline.sources.media.excerpts.landmarks import Landmarks, Mark
from shardline.sources.media.lengths import crc8, flac_frame
from shardline.sources.media.sparse import Sparse
from shardline.sources.storage.lazy import Encoded

_SEEK_TABLE = 3
_MOST_BLOCKS = 1000  # of metadata, each of which may cost a read
_PERIOD = 32_767  # after so many bits, a bit's effect on a frame's checksum repeats


class FlacIndex:
    """See `Index`. The length is that of the frames, whatever the header says."""

    def __init__(self, file: Sparse, start: int, limits: Limits) -> None:
        self._info = info = file[start + 8 : start + 42]
        at, table = _after_metadata(file, start)
        self._block, largest = int.from_bytes(info[2:4], "big"), int.from_bytes(info[7:10], "big")
        self._facts = facts = int.from_bytes(info[10:18], "big")
        self.rate, self.channels, stated = facts >> 44, (facts >> 41 & 7) + 1, facts % (1 << 36)
        self._width = (facts >> 36 & 31) + 1
        self._model = file[at : at + 16]
        opening = flac_frame(self._model, 0, self._block)
        if opening is None or opening.start or not self.rate or not self._block:
            raise Irregular("it does not begin with its first frame")
        raw = self._block * self.channels * (self._width + 1) // 8 + 64  # a frame that does not compress
        end = self._measure(file, at, stated, 2 * raw + (1 << 20), limits)
        self.length = end.sample
        step = min(largest or raw, raw, 2 * (len(file) - at) * self._block // self.length + 64)
        self._marks = Landmarks(self._scan, Mark(0, at), end, step, self.rate)
        self.nbytes = self._marks.nbytes + 1024
        points = struct.iter_unpack(">QQH", table[: len(table) // 18 * 18])
        self._marks.learn(Mark(sample, at + offset) for sample, offset, _ in points)
        # A stated length vouches for one file, unless there are more bytes than its frames can have.
        is_vouched = stated and len(file) - at <= (largest or raw) * (stated // self._block + 1)
        self._marks.survey(file.data, closely=not is_vouched)

    def read(self, data: Encoded, first: int, stop: int, limits: Limits) -> Samples:
        frames, marks = self._marks.cover(data, first, stop)
        samples = self._decode(frames, marks, limits)
        if samples is None:
            raise DataError(f"The FLAC file is damaged between bytes {marks[0].offset:,} and {marks[-1].offset:,}.")
        return samples[first - marks[0].sample : stop - marks[0].sample]

    def _measure(self, file: Sparse, start: int, stated: int, most: int, limits: Limits) -> Mark:
        """The end of the last frame, which must be whole. A tag may follow it."""
        for at in file.tails(most):
            tail = file[(at := max(at, start)) :]
            found = self._frames(tail)
            if found and (len(found) > 1 or found[0][2] == stated or at == start):
                break
        else:
            raise Irregular("no frame is near its end")
        place, last = found[-1][0], range(*found[-1][1:])
        if last.stop < stated and len(last) == self._block:
            raise DataError(f"The FLAC file is cut short: it ends after {last.stop:,} of its {stated:,} samples.")
        if stated not in (0, last.stop):
            raise Irregular("its header gives another length than its last frame")
        for size in itertools.islice(_possible_sizes(tail[place:]), 8):
            end = Mark(last.stop, at + place + size)
            if self._decode(tail[place : place + size], [Mark(last.start, at + place), end], limits) is not None:
                return end
        raise DataError("The FLAC file is cut short or damaged in its last frame.")

    def _scan(self, data: bytes, offset: int) -> list[Mark]:
        return [Mark(start, offset + at) for at, start, _ in self._frames(data)]

    def _frames(self, data: bytes) -> list[tuple[int, int, int]]:
        """Where each frame starts, and the start and the stop of its samples."""
        found = _lossless.flac_headers(data, self._model, self._block)
        while found and len(data) - found[-1][0] < 16:
            # The scan fills up a header that is cut off with zeros. A whole one reads the same with any filling.
            at, start, stop = found[-1]
            if flac_frame(data[at:].ljust(16, b"\xff"), 0, self._block) == range(start, stop):
                break
            found.pop()
        # Compressed samples may look like a header. A true one continues another, or is continued.
        starts, stops = {start for _, start, _ in found}, {stop for _, _, stop in found}
        return [frame for frame in found if frame[1] in stops or frame[2] in starts or len(found) == 1]

    def _decode(self, frames: bytes, marks: Sequence[Mark], limits: Limits) -> Samples | None:
        """The samples between the marks, or None if the frames are damaged."""
        first, count = marks[0].sample, marks[-1].sample - marks[0].sample
        limits.check("field_bytes", 4 * count * self.channels, "The sound, decoded")
        planes = np.empty((self.channels, count), np.float32)
        if _lossless.flac(frames, self.rate, self.channels, self._width, planes, first // self._block, first):
            return planes.T
        # The frames are unusual or damaged. They become a small file, which is decoded as any other.
        facts = (self._facts >> 36 << 36 | count % (1 << 36)).to_bytes(8, "big")
        header = b"fLaC\x80\0\0\x22" + self._info[:10] + facts + bytes(16)
        try:
            small = b"".join([header, *_renumbered(frames, marks, self._block)])
            samples, _ = sound.read(small, limits)
            if samples.shape == (count, self.channels):
                return samples
        except LimitError:
            raise
        except DataError:
            pass
        if b"fLaC" in frames:
            raise Irregular("it is several files that were joined")
        return None


def _after_metadata(file: Sparse, start: int) -> tuple[int, bytes]:
    """Where the frames begin, and the seek table if there is one. Pictures and padding are not read."""
    at, table = start + 4, b""
    for _ in range(_MOST_BLOCKS):
        if len(header := file[at : at + 4]) < 4:
            raise DataError("The FLAC file is cut short: it ends in its header.")
        at, body = at + 4 + int.from_bytes(header[1:], "big"), at + 4
        if header[0] & 127 == _SEEK_TABLE:
            table = file[body:at]
        if header[0] > 127:
            return at, table
    raise Irregular("its header has too many blocks")


def _possible_sizes(frame: bytes) -> Iterator[int]:
    """Where a frame may end: with the file, or else wherever its checksum fits."""
    yield len(frame)
    checksum = 0
    for size, byte in enumerate(frame[: 1 << 18], 1):
        before, checksum = checksum, checksum ^ byte << 8
        for _ in range(8):
            checksum = _times_x(checksum)
        if before and not checksum:
            yield size


def _times_x(value: int) -> int:
    return value << 1 ^ (0x18005 if value >> 15 else 0)


def _renumbered(frames: bytes, marks: Sequence[Mark], block: int) -> list[bytes | memoryview]:
    """The frames with numbers from 0, as a decoder expects them. A checksum that was wrong stays wrong."""
    view, base, counts_samples = memoryview(frames), marks[0], frames[1:2] == b"\xf9"
    headers, bodies, changes = [], [], []
    for mark, following in itertools.pairwise(marks):
        at, stop, number = mark.offset - base.offset, following.offset - base.offset, mark.sample - base.sample
        if stop - at < 9:
            raise DataError("A frame is cut short.")
        after = at + 4 + max(8 - (frames[at + 4] ^ 0xFF).bit_length(), 1)
        code = frames[at + 2]
        end = after + {6: 1, 7: 2}.get(code >> 4, 0) + {12: 1, 13: 2, 14: 2}.get(code & 15, 0)
        header = frames[at : at + 4] + _coded(number if counts_samples else number // block) + frames[after:end]
        headers.append(header := header + bytes([crc8(header)]))
        bodies.append(view[end + 1 : stop])
        changes.append((int.from_bytes(header, "big") ^ int.from_bytes(view[at : end + 1], "big")).to_bytes(16, "big"))
    # The checksum is linear: a changed bit changes it by a value that depends only on the distance to the end.
    rows, bits = np.nonzero(np.unpackbits(np.frombuffer(b"".join(changes), np.uint8)).reshape(-1, 128))
    distances = 8 * np.array([len(body) for body in bodies], np.int64)[rows] + 127 - bits
    mends = np.zeros(len(bodies), np.uint16)
    np.bitwise_xor.at(mends, rows, _effects()[distances % _PERIOD])
    pieces: list[bytes | memoryview] = []
    for header, body, mend in zip(headers, bodies, mends.tolist()):
        pieces += header, body[:-2], (int.from_bytes(body[-2:], "big") ^ mend).to_bytes(2, "big")
    return pieces


def _coded(number: int) -> bytes:
    """A frame's number, written as UTF-8 writes a character."""
    if number < 128:
        return bytes([number])
    size = (number.bit_length() + 3) // 5
    rest = [0x80 | number >> 6 * place & 63 for place in reversed(range(size - 1))]
    return bytes([0xFF00 >> size & 0xFF | number >> 6 * (size - 1), *rest])


@cache
def _effects() -> NDArray[np.uint16]:
    """The powers of x, modulo the checksum's polynomial."""
    powers = itertools.accumulate(range(_PERIOD - 1), lambda power, _: _times_x(power), initial=1)
    return np.array(list(powers), np.uint16)
