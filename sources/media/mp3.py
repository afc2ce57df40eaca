"""Count an MP3's frames. Its length header is optional, and may be wrong or describe only the first of several."""

from __future__ import annotations

import itertools
import re
from functools import cache
from typing import NamedTuple

from shardline.sources.errors import DataError
from shardline.sources.media.sparse import Sliced

# Kilobits a second for each code from 1 up, by whether the frame is MPEG-1 and by its layer.
_LOW_RATES = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
_BIT_RATES = {
    (True, 1): tuple(range(32, 449, 32)),
    (True, 2): (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
    (True, 3): (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
    (False, 1): (32, 48, 56, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256),
    (False, 2): _LOW_RATES,
    (False, 3): _LOW_RATES,
}
_LANDMARK = re.compile(rb"ID3[\2-\4]\0|\xff(?=[\xe2-\xff])")
XING = re.compile(rb"(?s)(?:Xing|Info)\0\0\0([\1\3\5\7\x09\x0b\x0d\x0f])(....)(....)")


class Kind(NamedTuple):
    """A frame's bytes, its samples, and their rate."""

    size: int
    samples: int
    rate: int


class Mp3:
    """The frames of an MP3, or of MPEG audio of another layer.

    Raises:
        DataError: If a length header tells of frames and bytes that are not there.
    """

    def __init__(self, data: bytes) -> None:
        self.data, self.starts = data, _frame_starts(data)
        self.header = XING.search(data, self.starts[0], self.starts[0] + 64) if self.starts else None
        self.stated = int.from_bytes(self.header[2], "big") if self.header else 0
        if self.header and self.stated >= len(self.starts) - 1:
            self._check_whole(self.header, 0)
        else:  # Each of several joined files may have a header.
            for number, start in enumerate(self.starts):
                if header := XING.search(data, start, start + 64):
                    self._check_whole(header, number)

    def _check_whole(self, header: re.Match[bytes], number: int) -> None:
        missing = int.from_bytes(header[2], "big") - (len(self.starts) - number - 1)
        size = int.from_bytes(header[3], "big") if header[1][0] & 2 else None
        end = self.starts[-1] + self._kind(self.starts[-1]).size
        if missing == 1 and not self.data.startswith(b"\xff", end):
            # Some encoders count the header's own frame, and the tag before it.
            is_cut = size is not None and size > len(self.data)
        else:
            is_cut = missing > 0 and (size is None or size > len(self.data) - self.starts[number])
        if is_cut:
            raise DataError("The MP3 file is cut short.")

    def exceeds(self, decoded: int) -> bool:
        """Whether there is more sound than the `decoded` samples that libsndfile gave."""
        if not self.starts:
            return False
        samples = self._kind(self.starts[0]).samples
        if not self.stated:
            return decoded < (len(self.starts) - bool(self.header)) * samples
        # A header's own frame is silent, and the header may ask to drop up to 4,095 samples at each end.
        return self.stated < len(self.starts) - 1 or decoded < self.stated * samples - 2 * 4095

    def runs(self) -> list[bytes]:
        """The frames without the tags between them, which FFmpeg takes for damage: a file for each sample rate."""
        runs = []
        for _, starts in itertools.groupby(self.starts, lambda start: self._kind(start).rate):
            frames = [self.data[start : start + self._kind(start).size] for start in starts]
            if header := XING.search(first := frames[0], 0, 64):  # FFmpeg drops samples where this count ends.
                frames[0] = first[: header.start(2)] + (len(frames) - 1).to_bytes(4, "big") + first[header.end(2) :]
            runs.append(b"".join(frames))
        return runs

    def _kind(self, start: int) -> Kind:
        return frame_kinds()[self.data[start : start + 3]]


def after_id3(data: Sliced, at: int = 0) -> int:
    """Where the ID3 tags at `at` end, if there are any."""
    while data.startswith(b"ID3", at):
        at += 10 + sum(byte << shift for byte, shift in zip(data[at + 6 : at + 10], (21, 14, 7, 0)))
    return at


def starts_with_frames(data: Sliced, at: int) -> bool:
    """Whether frames start at `at`. Other bytes can look like one frame's header, but hardly like four in step."""
    for number in range(4):
        if (kind := frame_kinds().get(data[at : at + 3])) is None:
            return number > 0 and at == len(data)
        at += kind.size
    return True


def _frame_starts(data: bytes) -> list[int]:
    kinds, starts, at = frame_kinds(), [], after_id3(data)
    while True:
        while (kind := kinds.get(data[at : at + 3])) and at + kind.size <= len(data):
            starts.append(at)
            at += kind.size
        while True:
            found = _LANDMARK.search(data, at)
            if found is None:
                return starts
            if found[0] != b"\xff":
                at = after_id3(data, found.start())
            elif starts_with_frames(data, found.start()):
                at = found.start()
                break
            else:
                at = found.end()


@cache
def frame_kinds() -> dict[bytes, Kind]:
    """What the first three bytes of a frame say of it."""
    kinds = {}
    for (version, divisor), layer in itertools.product({3: 1, 2: 2, 0: 4}.items(), (1, 2, 3)):
        samples, slot = (384, 4) if layer == 1 else (576 if layer == 3 and version != 3 else 1152, 1)
        for code, kilobits in enumerate(_BIT_RATES[version == 3, layer], 1):
            for rate_code, rate in enumerate((44_100 // divisor, 48_000 // divisor, 32_000 // divisor)):
                for unchecked, padded, private in itertools.product((0, 1), repeat=3):
                    second = 0xE0 | version << 3 | (4 - layer) << 1 | unchecked
                    third = code << 4 | rate_code << 2 | padded << 1 | private
                    size = (samples * kilobits * 125 // rate // slot + padded) * slot
                    kinds[bytes((0xFF, second, third))] = Kind(size, samples, rate)
    return kinds
