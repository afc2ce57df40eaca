"""The packets of a fragmented MP4, in which each `moof` box lists those of the `mdat` box after it."""

from __future__ import annotations

import warnings
from fractions import Fraction
from functools import partial
from typing import NamedTuple

import numpy as np

from shardline.sources.errors import ShardlineWarning
from shardline.sources.hashing import Numbers
from shardline.sources.media.seeking.boxes import MOST_IMPLIED, Contents, check_places, damaged, top_box
from shardline.sources.media.seeking.index import MOST_REORDERED, REMUX, Listing, NoIndex, Packets, Parts, joined
from shardline.sources.media.seeking.pieces import Pieces
from shardline.sources.storage.lazy import is_remote

_LIST_BYTES = 4096  # enough for most `moof` boxes
_TAIL_BYTES = 16 << 10  # enough for the `mfra` box of some 400 fragments
_SMALL, _STRIDE = 32 << 10, 1 << 20  # After a small fragment, the next are fetched a stride at a time.
_FEW = 8  # fragments: these are all listed, which gives a seed the clip that it has in the file's bytes
_COLUMNS = (0x100, 0x200, 0x400, 0x800)  # the flags by which a `trun` has durations, sizes, flags and delays
_NOT_KEY = 0x1010000  # the flags for "is no sync sample" and "depends on others"

# Where each fragment starts in the file, and when.
_Directory = tuple[list[int], list[int]]


class _Found(NamedTuple):
    packets: Packets
    has_clock: bool  # whether the first fragment tells its time
    lead: int  # by how many ticks, at most, a frame is shown before it is decoded. FFmpeg delays all by as much.


class _Runs:
    """The packets of some `trun` boxes, of which there can be no more than `most`."""

    def __init__(self, most: int) -> None:
        self.packets: list[Packets] = []
        self.most, self.lead = most, 0

    def add(self, box: Contents, defaults: list[int], base: int, clock: int, file_size: int) -> int:
        """Gives how long the box's packets last."""
        flags, count = box.fields("II")
        if count > self.most:
            raise damaged(box.name, f"claims {count:,} packets, more than there is room for")
        self.most -= count
        at = 8 + 4 * (flags & 1) + (flags & 4)
        present = [flag for flag in _COLUMNS if flags & flag]
        columns = dict(zip(present, box.rows(at, count, len(present))))
        durations, sizes, kinds, delays = (
            columns[flag] if flag in columns else np.full(count, default, np.int64)
            for flag, default in zip(_COLUMNS, (*defaults, 0))
        )
        if flags & 4 and not flags & 0x400:
            kinds[:1] = box.fields("I", at - 4)
        offsets = np.cumsum(sizes) - sizes + (base + (box.fields("i", 8)[0] if flags & 1 else 0))
        check_places(box.name, offsets, sizes, file_size)
        delays = delays.astype(np.int32)
        stamps = np.cumsum(durations) - durations + delays + clock
        self.packets.append(Packets(stamps, offsets, sizes, kinds & _NOT_KEY == 0))
        self.lead = max(self.lead, -int(delays.min(initial=0)))
        return int(durations.sum())


class Fragments(NamedTuple):
    """What the header says of one track's fragments."""

    track: int
    defaults: tuple[int, ...]  # a packet's duration, size and flags
    shift: int  # what to add to a time in a fragment, for a time of the container's clock

    @classmethod
    def of(cls, extension: Contents, track: int, shift: int) -> Fragments | None:
        """From the header's `mvex` box, if that provides for the track."""
        for box in extension.all(b"trex"):
            number, _, *defaults = box.fields("5I", 4)
            if number == track:
                return cls(track, tuple(defaults), shift)
        return None

    def frames(self, file: Pieces, start: int, early: Packets, duration: int, tick: Fraction) -> Listing | Parts:
        """The fragments from `start` on. The header itself lists the `early` packets, which last for `duration`."""
        offsets, times = self._from_sidx(file, start) or self._from_mfra(file, start) or ([], [])
        if len(early.stamps):
            offsets, times = [start, *offsets], [0, *times]
        bounds = np.array([start, *offsets[1:], file.size])
        ranges = np.stack([bounds[:-1], bounds[:-1] + _LIST_BYTES], 1)
        if len(early.stamps) and len(ranges) > 1:
            ranges[0] = ranges[1]  # The header's packets need no more bytes.
        if len(offsets) > _FEW:
            found = self._walk(file, start, int(bounds[1]), duration)
            if found.has_clock and len((first := joined([early, _delayed(early, found, found.lead)])).stamps):
                hints = np.maximum.accumulate(np.array(times, np.float64) - times[0]) * float(tick)
                return Parts(hints, 0.7, ranges, partial(self._part, bounds, first, early, found.lead))
        else:
            list(file.each(ranges.tolist()))
        found = self._walk(file, start, file.size, duration, warns=not offsets)
        packets = joined([early, _delayed(early, found, found.lead)])
        return Listing(packets, np.ones(len(packets.stamps), bool), tick)

    def _part(self, bounds: Numbers, first: Packets, early: Packets, lead: int, file: Pieces, number: int) -> Packets:
        if not number:
            return first
        found = self._walk(file, int(bounds[number]), int(bounds[number + 1]), 0)
        if not found.has_clock:
            raise NoIndex("some of its fragments do not tell their time")
        return _delayed(early, found, lead)

    def _from_sidx(self, file: Pieces, at: int) -> _Directory | None:
        """From a `sidx` box before the first fragment, if it reaches to the last."""
        while (box := top_box(file, at, _LIST_BYTES)) is not None and box.name in (b"sidx", b"free", b"styp"):
            at = box.stop
            if box.name != b"sidx":
                continue
            index = Contents(box.name, file.read(box.start, box.stop, _LIST_BYTES))
            track, _, _, gap, count = index.by_version("IIIIxxH", "IIQQxxH")
            sizes, durations, _ = index.rows(32 if index.data[0] == 1 else 24, count, 3)
            end = at + gap + int(sizes.sum())
            # A size with its top bit set stands for another `sidx`. With one entry, each fragment has its own.
            is_plain = track == self.track and count > 1 and 0 < sizes.min() <= sizes.max() < 1 << 31
            if is_plain and (end == file.size or file.read(end + 4, end + 8) == b"mfra"):
                return (at + gap + np.cumsum(sizes) - sizes).tolist(), (np.cumsum(durations) - durations).tolist()
        return None

    def _from_mfra(self, file: Pieces, start: int) -> _Directory | None:
        """From the `mfra` box, whose size is the last thing in the file."""
        tail = file.read(max(file.size - _TAIL_BYTES, start), file.size)
        at = file.size - int.from_bytes(tail[-4:], "big")
        if tail[-12:-8] != b"mfro" or at < start or file.read(at + 4, at + 8, file.size) != b"mfra":
            return None
        for box in Contents(b"mfra", file.read(at + 8, file.size)).all(b"tfra"):
            track, lengths, count = box.fields("3I", 4)
            if track != self.track or not count:
                continue
            layout, size = ("QQ", 19) if box.data[0] == 1 else ("II", 11)
            size += (lengths & 3) + (lengths >> 2 & 3) + (lengths >> 4 & 3)
            if 16 + count * size > len(box.data):
                raise damaged(box.name, f"claims {count:,} entries in {len(box.data):,} bytes")
            entries = (box.fields(layout, 16 + number * size) for number in reversed(range(count)))
            times = {offset: time for time, offset in entries}
            offsets = sorted(times)
            if start <= offsets[0] and offsets[-1] < at:
                return offsets, [times[offset] for offset in offsets]
        return None

    def _walk(self, file: Pieces, at: int, stop: int, clock: int, warns: bool = False) -> _Found:
        """The fragments in `[at, stop)`. If the first does not tell its time, that is `clock`."""
        runs = _Runs(min(stop - at, MOST_IMPLIED))
        has_clock, ahead, count = True, _LIST_BYTES, 0
        while at < stop and (box := top_box(file, at, ahead)) is not None and box.name != b"mfra":
            if box.name == b"moof":
                fragment = Contents(box.name, file.read(box.start, box.stop, ahead))
                for number, part in enumerate(fragment.all(b"traf")):
                    if part.one(b"tfhd").fields("I", 4) == (self.track,):
                        has_clock &= bool(runs.packets) or part.get(b"tfdt") is not None
                        clock = self._add(runs, part, at, number == 0, clock, file.size)
                if (count := count + 1) == 4 * _FEW and warns and is_remote(file.data):
                    message = f"A lazy MP4 has no list of its fragments, so each one costs a request. {REMUX}"
                    warnings.warn(message, ShardlineWarning, stacklevel=1)
            elif box.name == b"mdat":
                ahead = min(_STRIDE, stop - box.stop) if box.stop - at < _SMALL else _LIST_BYTES
            at = box.stop
        if at != stop != file.size:
            raise NoIndex("its fragments are not where its index says")
        return _Found(joined(runs.packets)._replace(unsettled=MOST_REORDERED), has_clock, runs.lead)

    def _add(self, runs: _Runs, part: Contents, at: int, is_first: bool, clock: int, file_size: int) -> int:
        """Append the packets of a `traf` in the `moof` at offset `at`. Gives the time after them."""
        header = part.one(b"tfhd")
        flags, place, defaults = header.fields("I")[0], 8, list(self.defaults)
        if flags & 1:
            at, place = header.fields("Q", place)[0], place + 8
        elif not flags & 0x20000 and not is_first:
            raise NoIndex("its fragments place each track after the one before")
        place += 4 * bool(flags & 2)
        for number, flag in enumerate((8, 0x10, 0x20)):
            if flags & flag:
                defaults[number], place = header.fields("I", place)[0], place + 4
        if (start := part.get(b"tfdt")) is not None:
            (clock,) = start.by_version("I", "Q")
        if max(at, clock) > 1 << 60:
            raise damaged(b"traf", "has numbers beyond all reason")
        for number, run in enumerate(part.all(b"trun")):
            if number and not run.fields("I")[0] & 1:
                raise NoIndex("its fragments place each run of packets after the one before")
            clock += runs.add(run, defaults, at, clock + self.shift, file_size)
        return clock


def _delayed(early: Packets, found: _Found, lead: int) -> Packets:
    if found.lead and len(early.stamps):
        raise NoIndex("its header and its fragments count time in different ways")
    return found.packets._replace(stamps=found.packets.stamps + lead)
