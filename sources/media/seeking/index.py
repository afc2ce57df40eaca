"""Where a video's packets lie in its file, and when they are shown."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardline.sources.hashing import Numbers
from shardline.sources.media.seeking.pieces import Pieces

Seconds = NDArray[np.float64]
Mask = NDArray[np.bool_]

# In H.264 and HEVC, at most this many frames come before a frame in the file and are shown after it.
MOST_REORDERED = 16
REMUX = "To give it an index, run: ffmpeg -i IN -c copy -movflags +faststart OUT.mp4"


class NoIndex(Exception):
    """The file has no index that we can rely on, so FFmpeg has to read all of it. The text says why."""


class FalseGuide(NoIndex):
    """The frames that came out of the decoder are not those that the packets promised."""

    def __init__(self) -> None:
        super().__init__("its frames are not those that its index lists")


class Packets(NamedTuple):
    """Packets of a video track, in the order of decoding."""

    stamps: Numbers  # when each is shown, in ticks of the container's clock
    offsets: Numbers
    sizes: Numbers
    is_key: Mask
    unsettled: int = 0  # how many of these frames, at most, are shown after one that comes later in the file

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self[:4])


def joined(parts: Sequence[Packets]) -> Packets:
    """The packets of all `parts`, one after the other."""
    if len(parts) == 1:
        return parts[0]
    none = np.empty(0, np.int64)
    parts = [Packets(none, none, none, none > 0), *parts]
    stamps, offsets, sizes, is_key = (np.concatenate([part[column] for part in parts]) for column in range(4))
    return Packets(stamps, offsets, sizes, is_key, parts[-1].unsettled)


class Listing:
    """The frames that some packets show, and the keyframes from which they can be decoded."""

    def __init__(
        self, packets: Packets, is_shown: Mask, tick: Fraction, origin: int | None = None, gaps: Sequence[int] = ()
    ) -> None:
        """`origin` is the first frame's stamp. `gaps` are the packets that do not follow the one before them."""
        self.packets, self.ends = packets, np.array([*gaps, len(is_shown)])
        numbers = np.flatnonzero(is_shown)
        self.numbers = numbers[np.argsort(packets.stamps[numbers], kind="stable")]  # each frame's packet
        self.keys = np.flatnonzero(packets.is_key)
        self.key_stamps, shown = packets.stamps[self.keys], packets.stamps[self.numbers]
        if not len(shown) or not len(self.keys) or shown[0] < self.key_stamps[0]:
            raise NoIndex("it does not start with a keyframe")
        if not np.diff(shown).all() or (np.diff(self.key_stamps) <= 0).any():
            raise NoIndex("its frames' times repeat or go back")
        self.origin = int(shown[0]) if origin is None else origin
        self.times: Seconds = np.asarray((shown - self.origin) * float(tick))
        self.times.flags.writeable = False
        self.is_reordered = bool((np.diff(packets.stamps) < 0).any())

    @property
    def nbytes(self) -> int:
        return self.packets.nbytes + self.numbers.nbytes + self.times.nbytes + 2 * self.keys.nbytes


class Parts(NamedTuple):
    """A file whose index names only its parts: fragments, or runs of clusters. Each part lists its own packets."""

    hints: Seconds  # about when each starts, from the start of the first
    ahead: float  # how far past an instant to look, in seconds, to find the frames around it at the first try
    ranges: Numbers  # for each, the start and the stop of the bytes that `parse` is likely to read
    parse: Callable[[Pieces, int], Packets]


class Index(NamedTuple):
    """What a file's header says of its first video track."""

    description: bytes  # a file of the same format with that track alone, and with no packets
    tick: Fraction  # of the container's clock, in seconds
    frames: Listing | Parts
    advance: float = 0  # seconds. If an edit starts between two frames, FFmpeg moves all frames this much earlier.

    @property
    def nbytes(self) -> int:
        listed = self.frames.nbytes if isinstance(self.frames, Listing) else 32 * len(self.frames.hints)
        return len(self.description) + listed
