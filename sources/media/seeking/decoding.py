"""Fetch and decode only the packets that chosen frames rest on."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from shardline.sources.hashing import Numbers
from shardline.sources.media.ffmpeg import load
from shardline.sources.media.seeking.index import MOST_REORDERED, FalseGuide, Listing, Packets
from shardline.sources.media.seeking.pieces import Pieces

_GAP = 32 << 10  # Packets that are no further apart come in one request, with the other tracks' bytes between them.
_REQUEST = 4 << 20  # A longer range is split at about this size.


class Decoded(NamedTuple):
    """A frame, and the shape that the codec gives its pixels."""

    frame: Any
    aspect: Fraction | None


class _Run(NamedTuple):
    """Packets from a keyframe on, and the stamps of the frames that are wanted of them."""

    first: int
    stop: int
    wanted: list[int]


class _NeedsCare(Exception):
    """A frame of this video may not be final as soon as its own packet is decoded."""


class Seeker:
    """Decodes frames of one video. It checks what comes out against the index, and raises `FalseGuide`."""

    def __init__(self, file: Pieces, codec: Any) -> None:
        self._file, self._codec, self._av = file, codec, load("video")
        self._may_skip = _may_skip(codec)
        self._is_careful = False  # whether to skip nothing, and to go on until the decoder gives a frame unasked

    def frames(self, listing: Listing, numbers: Numbers) -> Iterator[Decoded]:
        """The frames of the packets `numbers`, which are in the order of showing."""
        done = 0
        try:
            for decoded in self._frames(listing, numbers):
                done += 1
                yield decoded
        except _NeedsCare:
            self._is_careful = True
            yield from self._frames(listing, numbers[done:])

    def _frames(self, listing: Listing, numbers: Numbers) -> Iterator[Decoded]:
        runs = _runs(listing, numbers, MOST_REORDERED + 1 if self._is_careful else 0)
        if not runs:
            return
        packets = self._read(listing.packets, np.concatenate([np.arange(run.first, run.stop) for run in runs]))
        for run in runs:
            own = itertools.islice(packets, run.stop - run.first)
            yield from self._decode(listing, run, own)
            for _ in own:  # The frames came out sooner than they might have.
                pass

    def _read(self, packets: Packets, numbers: Numbers) -> Iterator[memoryview]:
        starts = packets.offsets[numbers]
        stops = starts + packets.sizes[numbers]
        gaps, blocks = starts[1:] - stops[:-1], np.cumsum(stops - starts) // _REQUEST
        cuts = [0, *(np.flatnonzero((gaps < 0) | (gaps > _GAP) | (np.diff(blocks) > 0)) + 1).tolist(), len(numbers)]
        places = list(zip(starts.tolist(), stops.tolist()))
        groups = [places[first:stop] for first, stop in itertools.pairwise(cuts)]
        for group, (offset, piece) in zip(groups, self._file.each([(group[0][0], group[-1][1]) for group in groups])):
            view = memoryview(piece)
            for start, stop in group:
                yield view[start - offset : stop - offset]

    def _decode(self, listing: Listing, run: _Run, packets: Iterator[memoryview]) -> Iterator[Decoded]:
        codec, stamps = self._codec, listing.packets.stamps[run.first : run.stop]
        codec.flush_buffers()
        if codec.name == "h264":  # A stream need not say how far it reorders, and a low guess would drop frames.
            depth = int((np.argsort(stamps) - np.arange(len(stamps))).max())
            codec.reorder_depth = max(codec.reorder_depth, min(depth, MOST_REORDERED))
        key, aspects = int(stamps[0]), dict.fromkeys(run.wanted)
        pending, has_begun, skips = run.wanted[::-1], False, self._may_skip and not self._is_careful
        turns = iter(stamps.tolist()) if self._is_careful and not listing.is_reordered else None
        for stamp, data in itertools.chain(zip(stamps.tolist(), packets), [(None, None)]):
            packet = None
            if data is not None:
                packet = self._av.Packet(len(data))  # A copy, because the decoder needs zeros after the end.
                packet.update(data)
                packet.pts = stamp
                packet.is_keyframe = stamp == key
                if self._may_skip:
                    codec.skip_frame = "NONREF" if skips and stamp != key and stamp not in aspects else "DEFAULT"
            try:
                frames = codec.decode(packet)
            except self._av.InvalidDataError:  # Damage, or the packet needs settings that came with an earlier one.
                raise FalseGuide from None
            if stamp in aspects:  # The codec tells it for the last packet, whose frame comes out later.
                aspects[stamp] = codec.sample_aspect_ratio
            for frame in frames:
                self._check_final(listing, frame)
                if (time := frame.pts) == key:
                    has_begun = frame.key_frame
                if time is None or time > pending[-1] or (time >= key and not has_begun):
                    raise FalseGuide
                if turns is not None and time != next(turns, None):
                    raise FalseGuide
                if time == pending[-1]:
                    yield Decoded(frame, aspects[pending.pop()])
                    if not pending:
                        return
        raise FalseGuide

    def _check_final(self, listing: Listing, frame: Any) -> None:
        if self._is_careful:
            return
        # A field of an interlaced frame may have a packet of its own. And if the codec reorders frames while the
        # index does not, the index may give times in the order of decoding, which only later frames reveal.
        if frame.interlaced_frame or (not listing.is_reordered and self._codec.has_b_frames):
            raise _NeedsCare


def _may_skip(codec: Any) -> bool:
    """Whether no frame rests on those that the codec calls non-reference frames."""
    if codec.name == "hevc":  # There, the frames of a higher temporal layer may. The header counts the layers.
        header = codec.extradata or b""
        return len(header) > 22 and header[0] == 1 and header[21] >> 3 & 7 == 1
    return bool(codec.name == "h264")


def _runs(listing: Listing, numbers: Numbers, extra: int) -> list[_Run]:
    """The runs to decode, in order. Each has `extra` packets past the last that it needs, where there are any."""
    stamps = listing.packets.stamps[numbers]
    # By time, not by position: a frame may follow a keyframe in the file and yet rest on the one before.
    keys = listing.keys[np.searchsorted(listing.key_stamps, stamps, "right") - 1]
    if (keys > numbers).any():
        raise FalseGuide
    stops = np.minimum(numbers + 1 + extra, listing.ends[np.searchsorted(listing.ends, numbers, "right")])
    runs: list[_Run] = []
    for key, stop, stamp in zip(keys.tolist(), stops.tolist(), stamps.tolist()):
        if runs and key < runs[-1].stop:
            runs[-1].wanted.append(stamp)
            runs[-1] = runs[-1]._replace(stop=max(stop, runs[-1].stop))
        else:
            runs.append(_Run(key, stop, [stamp]))
    return runs
