"""Parts of an MP3. Its frames do not say where they are, so they are counted once, unless all have one size."""

from __future__ import annotations

import io
from collections.abc import Callable

import numpy as np

from shardline.sources.extras import require
from shardline.sources.hashing import Numbers
from shardline.sources.limits import Limits
from shardline.sources.media.excerpts.index import Irregular, Samples
from shardline.sources.media.mp3 import XING, Mp3, frame_kinds
from shardline.sources.media.sound import with_ffmpeg, with_libsndfile
from shardline.sources.media.sparse import Sparse
from shardline.sources.storage.lazy import Encoded, read_range

_RESERVOIR = 511  # the most bytes that a frame takes from those before it
_OVERHEAD = 38  # the most bytes of a frame that are not in the reservoir
_TRIMMED = 4095 + 1105  # the most samples that a decoder drops at either end
_CYCLE = 8  # frames, after which the decoders' filters add in the same order again
_SLACK = 4  # bytes by which padding moves a frame of a constant bit rate


class Mp3Index:
    """See `Index`. A part is decoded behind the file's own length header, so that the same delay is dropped."""

    def __init__(self, file: Sparse, start: int, limits: Limits) -> None:
        self._kind = frame_kinds()[file[start : start + 3]]
        opening = file[start : start + self._kind.size]
        self.rate, self.channels = self._kind.rate, 1 if opening[3:4] >= b"\xc0" else 2
        self._header = opening if XING.search(opening, 0, 64) else b""
        self._start, self._by_ffmpeg = start + len(self._header), False
        self._starts: Numbers | None = None
        self._overstated = 0  # frames that the header counts and the file lacks: some encoders count the header's own
        self._stated_share = 1.0  # of the bytes: FFmpeg trims no end where the header counts far too few
        if not self._is_constant(file):
            self._count_frames(file, limits)
        self.nbytes = 2048 + (0 if self._starts is None else self._starts.nbytes)
        last = max(self._count - 2 * _TRIMMED // self._kind.samples - 2, 0) // _CYCLE * _CYCLE
        self.length = last * self._kind.samples + len(self._decode(file.__getitem__, last, self._count, limits))
        if self._by_ffmpeg and last:
            self._check(self._decode(file.__getitem__, 0, self._count - last, limits), self._count - last)

    def read(self, data: Encoded, first: int, stop: int, limits: Limits) -> Samples:
        each = self._kind.samples
        begin, end = max(first // each - 3, 0), min((stop + 2 * _TRIMMED) // each + 2, self._count)
        needed = self._offset(begin) - _RESERVOIR - _SLACK
        while begin and (begin % _CYCLE or self._offset(begin) > needed):
            begin, needed = begin - 1, needed - _OVERHEAD
        samples = self._decode(lambda span: read_range(data, span.start, span.stop), begin, end, limits)
        self._check(samples, end - begin)
        return samples[first - begin * each : stop - begin * each]

    def _check(self, samples: Samples, frames: int) -> None:
        """Every part loses as many samples to trimming as the last did, unless the decoder passed over a frame."""
        if len(samples) != self.length - (self._count - frames) * self._kind.samples:
            raise Irregular("the decoder passes over some of its frames")

    def _is_constant(self, file: Sparse) -> bool:
        """Whether the header vouches for one bit rate, and its count of frames leads to the end of the file."""
        header, model = XING.search(self._header, 0, 64), file[self._start : self._start + 3]
        if not header or not header[0].startswith(b"Info") or model not in frame_kinds():
            return False
        if any(self._header[6 : header.start()]):  # A decoder takes such a frame for sound.
            return False
        self._count, self._model = int.from_bytes(header[2], "big"), model
        size = frame_kinds()[model[:2] + bytes([model[2] & ~2])].size
        # The mean size has a fraction that padding makes up. Bit rates are whole kilobits, and show it.
        kilobits = round((size + 0.5) * self.rate / (125 * self._kind.samples))
        self._mean = self._kind.samples * kilobits * 125 / self.rate
        self._end = len(file) - 128 * file.startswith(b"TAG", max(len(file) - 128, 0))
        return self._count > 0 and abs(self._offset(self._count) - self._end) <= _SLACK

    def _count_frames(self, file: Sparse, limits: Limits) -> None:
        limits.check("member_bytes", len(file), "The MP3, whose frames must be counted")
        mp3 = Mp3(data := file[:])
        starts = np.array(mp3.starts[bool(self._header) :], np.int64)
        values = np.frombuffer(data, np.uint8)
        if not len(starts) or bool(mp3.header) != bool(self._header):
            raise Irregular("it has too few frames")
        kinds = (values[starts + 1] & 0x1E) << 3 | values[starts + 2] & 0x0C | (values[starts + 3] >= 0xC0)
        if (kinds != kinds[0]).any() or kinds[0] & 1 != (self.channels == 1):
            raise Irregular("its rate or its channels change midway")
        soundfile = require("soundfile", "audio")
        try:
            with soundfile.SoundFile(io.BytesIO(data)) as sound:
                self._by_ffmpeg = mp3.exceeds(sound.frames)
        except soundfile.LibsndfileError:
            self._by_ffmpeg = True
        self._starts, self._count = starts, len(starts)
        self._end = mp3.starts[-1] + frame_kinds()[data[mp3.starts[-1] : mp3.starts[-1] + 3]].size
        if not self._by_ffmpeg:
            self._overstated = max(mp3.stated - self._count, 0)
        elif mp3.header:
            self._stated_share = int.from_bytes(mp3.header[3], "big") / len(mp3.runs()[0])

    def _offset(self, frame: int) -> int:
        if self._starts is None:
            return self._start + round(frame * self._mean)
        return int(self._starts[frame]) if frame < self._count else self._end

    def _frames(self, read: Callable[[slice], bytes], begin: int, end: int) -> list[bytes]:
        low = max(self._offset(begin) - _SLACK, self._start)
        data, kinds = read(slice(low, min(self._offset(end) + _SLACK, self._end))), frame_kinds()
        if self._starts is not None:
            starts = (self._starts[begin:end] - low).tolist()
            return [data[at : at + kinds[data[at : at + 3]].size] for at in starts]
        frames: list[bytes] = []
        at = data.find(self._model[:2], 0, 2 * _SLACK + 2)
        for number in range(begin, end):
            kind = kinds.get(data[at : at + 3])
            if kind is None or abs(low + at - self._offset(number)) > _SLACK or at + kind.size > len(data):
                raise Irregular("its frames are not where its constant bit rate puts them")
            frames.append(data[at : at + kind.size])
            at += kind.size
        return frames

    def _decode(self, read: Callable[[slice], bytes], begin: int, end: int, limits: Limits) -> Samples:
        frames = self._frames(read, begin, end)
        if begin and frames[0][1] & 6 == 2:
            _silence_orphans(frames)
        if header := XING.search(self._header, 0, 64):
            counts = (len(frames) + self._overstated).to_bytes(4, "big")
            stated = min(round((len(self._header) + sum(map(len, frames))) * self._stated_share), 0xFFFFFFFF)
            size = stated.to_bytes(4, "big") if header[1][0] & 2 else header[3]
            frames.insert(0, self._header[: header.start(2)] + counts + size + self._header[header.end(3) :])
        if self._by_ffmpeg:
            return np.concatenate([samples for samples, _ in with_ffmpeg(b"".join(frames))])
        count, small = len(frames) * self._kind.samples, b"".join(frames)
        if not header:  # libsndfile stops at a length that it guesses from the first frame's size and the file's.
            lacking = len(frames) * (max(map(len, frames)) + 1) - len(small)
            small += frames[-1] * (lacking // len(frames[-1]) + 2)
        soundfile = require("soundfile", "audio")
        try:
            with soundfile.SoundFile(io.BytesIO(small)) as sound:
                return with_libsndfile(sound, limits, count)[0]
        except soundfile.LibsndfileError:
            raise Irregular("libsndfile does not open a part of it") from None


def _silence_orphans(frames: list[bytes]) -> None:
    """Empty the first frames, whose sound begins in frames that are not there. A decoder would print a complaint."""
    available = 0
    for number, frame in enumerate(frames):
        is_first_version, is_mono = frame[1] & 8, frame[3] >= 0xC0
        at, size = 4 if frame[1] & 1 else 6, (17 if is_mono else 32) if is_first_version else (9 if is_mono else 17)
        shift = 7 if is_first_version else 8
        if int.from_bytes(frame[at : at + 2], "big") >> shift <= available:
            return
        frames[number] = frame[:at] + (available << shift).to_bytes(2, "big") + bytes(size - 2) + frame[at + size :]
        available += len(frame) - at - size
