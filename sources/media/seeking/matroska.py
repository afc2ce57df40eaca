"""The index of a Matroska or WebM file: its cues point to clusters, and those list their own packets."""

from __future__ import annotations

import struct
from fractions import Fraction
from functools import partial

import numpy as np

from shardline.sources.errors import DataError
from shardline.sources.hashing import Numbers
from shardline.sources.media.containers import CLUSTER, SEGMENT, Box, elements
from shardline.sources.media.ffmpeg import check_whole
from shardline.sources.media.seeking.index import MOST_REORDERED, Index, NoIndex, Packets, Parts
from shardline.sources.media.seeking.pieces import Pieces

_SEEK_HEAD, _INFO, _TRACKS, _CUES = b"\x11\x4d\x9b\x74", b"\x15\x49\xa9\x66", b"\x16\x54\xae\x6b", b"\x1c\x53\xbb\x6b"
_SEEK_ID, _SEEK_POSITION, _TIMESTAMP_SCALE = b"\x53\xab", b"\x53\xac", b"\x2a\xd7\xb1"
_TRACK_ENTRY, _TRACK_NUMBER, _TRACK_TYPE, _CODEC_ID = b"\xae", b"\xd7", b"\x83", b"\x86"
_ENCODINGS, _CODEC_DELAY, _TRACK_SCALE = b"\x6d\x80", b"\x56\xaa", b"\x23\x31\x4f"
_CUE_POINT, _CUE_TIME, _CUE_POSITIONS, _CUE_TRACK, _CUE_CLUSTER = b"\xbb", b"\xb3", b"\xb7", b"\xf7", b"\xf1"
_TIMESTAMP, _SIMPLE_BLOCK, _BLOCK_GROUP, _BLOCK, _REFERENCE = b"\xe7", b"\xa3", b"\xa0", b"\xa1", b"\xfb"

# Codecs whose packets go to the decoder as they lie in the file, and show one frame each.
_REORDERING = (b"V_MPEG4/ISO/AVC", b"V_MPEGH/ISO/HEVC", b"V_MPEG4/ISO/ASP")
_IN_ORDER = (b"V_VP9", b"V_AV1", b"V_MJPEG", b"V_FFV1")
_ONE = (struct.pack(">f", 1), struct.pack(">d", 1))
_AHEAD = 32 << 10  # enough for the cues of some 1,500 keyframes
_PEEK = 2048  # bytes of the next part, to see whether it starts with a keyframe
_MOST_ELEMENTS = 32  # before the first cluster; each may cost a round trip

_Block = tuple[int, int, int, bool]  # a row of `Packets`


def read_index(file: Pieces) -> Index:
    """The index of the first video track."""
    preamble = _element(file, 0)
    segment = _element(file, preamble.stop)
    if segment.name != SEGMENT or preamble.stop > _AHEAD:
        raise NoIndex("we find no header in it")
    check_whole("video", file.size, segment.stop)
    places, first_cluster = _top_level(file, segment)
    info, tracks, cues = (_contents(file, places, name) for name in (_INFO, _TRACKS, _CUES))
    entry, number, reorders = _video_track(tracks)
    scale = _number(_children(info).get(_TIMESTAMP_SCALE, b"")) or 1_000_000
    if scale >= 1 << 31:
        raise NoIndex("its clock is too coarse")
    tick, times = Fraction(scale, 10**9), _cued(cues, number)
    offsets = sorted(times)
    if not offsets:
        raise NoIndex("its cues name no frames")
    if not first_cluster <= segment.start + offsets[0] <= segment.start + offsets[-1] < segment.stop:
        raise NoIndex("its cues point outside its clusters")
    stop = places[_CUES] if places[_CUES] > segment.start + offsets[-1] else segment.stop
    if stop != segment.stop and _has_cluster(file, stop, segment.stop):
        stop = segment.stop
    bounds = np.array([first_cluster, *(segment.start + offset for offset in offsets[1:]), stop])
    hints = np.maximum.accumulate([float(times[offset] - times[offsets[0]]) for offset in offsets]) * float(tick)
    ranges = np.stack([bounds[:-1], np.minimum(bounds[1:] + _PEEK * reorders, stop)], 1)
    body = _wrapped(_INFO, info) + _wrapped(_TRACKS, _wrapped(_TRACK_ENTRY, entry)) + _wrapped(CLUSTER, b"\xe7\x81\0")
    description = file.read(0, preamble.stop) + _wrapped(SEGMENT, body)
    return Index(description, tick, Parts(hints, 0.05, ranges, partial(_part, bounds, number, reorders)))


def _element(file: Pieces, at: int) -> Box:
    box = next(elements(file.read(at, at + 12, _AHEAD), 0, file.size - at), None)
    if box is None:
        raise NoIndex("its header has bytes that are no element")
    return Box(box.name, at + box.start, at + box.stop)


def _top_level(file: Pieces, segment: Box) -> tuple[dict[bytes, int], int]:
    """The offsets of the segment's elements, by name, and that of its first cluster."""
    places: dict[bytes, int] = {}
    at = segment.start
    for _ in range(_MOST_ELEMENTS):
        if at >= segment.stop:
            break
        if (box := _element(file, at)).name == CLUSTER:
            return places, at
        places[box.name] = at
        if box.name == _SEEK_HEAD:
            head = _contents(file, places, _SEEK_HEAD)
            for seek in elements(head, 0, len(head)):
                fields = _children(head[seek.start : seek.stop])
                if _SEEK_ID in fields and _SEEK_POSITION in fields:
                    places.setdefault(fields[_SEEK_ID], segment.start + _number(fields[_SEEK_POSITION]))
        at = box.stop
    raise NoIndex("we find no cluster in it")


def _has_cluster(file: Pieces, at: int, stop: int) -> bool:
    while at < stop and (box := _element(file, at)).name != CLUSTER:
        at = box.stop
    return at < stop


def _contents(file: Pieces, places: dict[bytes, int], name: bytes) -> bytes:
    if name in places:
        check_whole("video", file.size, places[name] + 1)
        if (box := _element(file, places[name])).name == name:
            check_whole("video", file.size, box.stop)
            return file.read(box.start, box.stop, 64)
    raise NoIndex("it has no cues" if name == _CUES else "we find no header in it")


def _children(data: bytes) -> dict[bytes, bytes]:
    return {box.name: data[box.start : box.stop] for box in elements(data, 0, len(data))}


def _number(data: bytes) -> int:
    if len(data) > 8 or (number := int.from_bytes(data, "big")) > 1 << 60:
        raise DataError("The video's index is damaged: it has a number beyond all reason. Copy the file again.")
    return number


def _wrapped(name: bytes, contents: bytes) -> bytes:
    return name + (1 << 56 | len(contents)).to_bytes(8, "big") + contents


def _video_track(tracks: bytes) -> tuple[bytes, int, bool]:
    """The first video track's entry, its number, and whether its codec may reorder frames."""
    for box in elements(tracks, 0, len(tracks)):
        fields = _children(entry := tracks[box.start : box.stop]) if box.name == _TRACK_ENTRY else {}
        if _number(fields.get(_TRACK_TYPE, b"")) != 1:
            continue
        codec, number = fields.get(_CODEC_ID, b"").rstrip(b"\0"), _number(fields.get(_TRACK_NUMBER, b""))
        if codec not in _REORDERING + _IN_ORDER:
            raise NoIndex(f"its packets are of the kind {codec[:32].decode('latin-1')}")
        if _ENCODINGS in fields:
            raise NoIndex("its packets are compressed or encrypted")
        if _number(fields.get(_CODEC_DELAY, b"")) or fields.get(_TRACK_SCALE, _ONE[0]) not in _ONE or number > 126:
            raise NoIndex("its video track has settings that we leave to FFmpeg")
        return entry, number, codec in _REORDERING
    raise NoIndex("we find no video track in it")


def _cued(cues: bytes, track: int) -> dict[int, int]:
    """The time of the first keyframe that the cues name in each cluster, by the cluster's offset in the segment."""
    times: dict[int, int] = {}
    for point in elements(cues, 0, len(cues)):
        time = 0
        for box in elements(cues, point.start, point.stop) if point.name == _CUE_POINT else ():
            if box.name == _CUE_TIME:
                time = _number(cues[box.start : box.stop])
            elif box.name == _CUE_POSITIONS:
                fields = _children(cues[box.start : box.stop])
                if _number(fields.get(_CUE_TRACK, b"")) == track and _CUE_CLUSTER in fields:
                    times.setdefault(_number(fields[_CUE_CLUSTER]), time)
    return times


def _part(bounds: Numbers, track: int, reorders: bool, file: Pieces, number: int) -> Packets:
    """The packets from one cluster with a cue to the next."""
    start, stop = bounds[number : number + 2].tolist()
    peek = min(stop + _PEEK * reorders, int(bounds[-1]))
    offset, data = file.holding(start, peek)
    blocks: list[_Block] = []
    at = start - offset
    # With a stop that is too far, an element of unknown size is seen to reach past the part.
    for box in elements(data, at, 1 << 62):
        if at == stop - offset:
            break
        if box.stop > stop - offset or (box.name != CLUSTER and at == start - offset):
            raise NoIndex("its clusters are not where its cues say")
        if box.name == CLUSTER and _add_blocks(blocks, data, box, track) != box.stop:
            raise NoIndex("a cluster in it has bytes that are no element")
        at = box.stop
    if at != stop - offset:
        raise NoIndex("its clusters are not where its cues say")
    following: list[_Block] = []
    if (box := next(elements(data, at, peek - offset), Box(b"", 0, 0))).name == CLUSTER:
        _add_blocks(following, data, box._replace(stop=min(box.stop, peek - offset - 32)), track)
    is_closed = not reorders or (following and following[0][3])
    stamps, offsets, sizes, is_key = np.array(blocks, np.int64).reshape(-1, 4).T
    return Packets(stamps, offsets + offset, sizes, is_key > 0, 0 if is_closed else MOST_REORDERED)


def _add_blocks(blocks: list[_Block], data: bytes, cluster: Box, track: int) -> int:
    """Append a cluster's packets of one track. Gives the offset at which its last element ends."""
    clock, at, mark = None, cluster.start, bytes([0x80 | track])
    for name, start, stop in elements(data, cluster.start, cluster.stop):
        at, is_key = stop, None
        if name == _TIMESTAMP:
            clock = _number(data[start:stop])
        elif name == _BLOCK_GROUP:
            inside = {box.name: box for box in elements(data, start, stop)}
            # Until all of a group is read, a reference to another frame may yet follow.
            is_key = _REFERENCE not in inside and stop <= len(data)
            name, start, stop = inside.get(_BLOCK, Box(b"", 0, 0))
        if name in (_SIMPLE_BLOCK, _BLOCK) and len(head := data[start : start + 4]) == 4:
            if head[0] < 0x80:
                raise NoIndex("its blocks name their tracks in several bytes")
            if head[:1] == mark:
                stamp = -1 if clock is None else clock + int.from_bytes(head[1:3], "big", signed=True)
                if head[3] & 6 or stamp < 0 or not start + 4 < stop <= at:
                    raise NoIndex("it has blocks that are not one frame with a time")
                blocks.append((stamp, start + 4, stop - start - 4, head[3] >= 0x80 if is_key is None else is_key))
    return at
