"""What a container says and PyAV does not pass on: its size, and the border to crop from its frames."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

MP4_BOXES = b"ftyp styp moov moof mdat mfra sidx emsg meta udta uuid free skip wide".split()
MATROSKA, SEGMENT, CLUSTER = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75"
_BOX_NAME = re.compile(rb"[ -~\xa9]{4}")
_BLOCKS = (b"\xa3", b"\xa0")
_ASF = bytes.fromhex("3026b2758e66cf11a6d900aa0062ce6c")
_ASF_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")


class Box(NamedTuple):
    """A box of an MP4 or an element of a Matroska file, and where its contents lie."""

    name: bytes
    start: int
    stop: int


class Border(NamedTuple):
    """The pixels on each side of a frame that are not to be shown."""

    top: int = 0
    bottom: int = 0
    left: int = 0
    right: int = 0


def declared_size(data: bytes) -> int:
    """The size that the container claims, or 0. Bytes that follow the container do not count."""
    if data.startswith(b"RIFF") and data[8:12] != b"WAVE":
        end = 0
        while end == 0 or data[end : end + 4] + data[end + 8 : end + 12] == b"RIFFAVIX":  # A long AVI has more.
            size = int.from_bytes(data[end + 4 : end + 8], "little")
            if size == 0xFFFFFFFF:
                break
            end += size + 8
        return end
    if data.startswith(MATROSKA):
        stops = (box.stop for box in elements(data, 0, len(data)) if box.name in (SEGMENT, CLUSTER, *_BLOCKS))
        return max(stops, default=0)
    if data.startswith(_ASF) and (at := data.find(_ASF_PROPERTIES)) > 0:
        is_live = int.from_bytes(data[at + 88 : at + 92], "little") & 1
        return 0 if is_live else int.from_bytes(data[at + 40 : at + 48], "little")
    if data[:940:188] == b"G" * 5 and data[len(data) // 188 * 188 :].startswith(b"G"):
        return len(data) + -len(data) % 188  # A transport stream is packets of 188 bytes that start with a G.
    if data.startswith(b".SoX"):
        return int.from_bytes(data[4:8], "little") + 4 * int.from_bytes(data[8:16], "little")
    if data[4:8] in MP4_BOXES:
        # Any bytes can pass for a box's size and name, so only a name that we know is believed.
        known = [box for box in boxes(data, 0, len(data)) if box.name in MP4_BOXES]
        return known[-1].stop + (8 if known[-1].name == b"moof" else 0) if known else 0  # A `moof` needs an `mdat`.
    return 0


def border(data: bytes, width: int, height: int) -> Border:
    """What the container crops from its first video track, whose frames have the given size."""
    found = Border()
    if data.startswith(MATROSKA):
        path = (SEGMENT, b"\x16\x54\xae\x6b", b"\xae", b"\xe0")  # Segment, Tracks, TrackEntry, Video
        for video in descend(data, path, is_mp4=False)[:1]:
            values = {box.name: data[box.start : box.stop] for box in elements(data, video.start, video.stop)}
            names = (b"\x54\xbb", b"\x54\xaa", b"\x54\xcc", b"\x54\xdd")  # PixelCrop: top, bottom, left, right
            found = Border(*(int.from_bytes(values.get(name, b""), "big") for name in names))
    elif data[4:8] in MP4_BOXES:
        for media in [box for box in descend(data, (b"moov", b"trak", b"mdia")) if is_video(data, box)][:1]:
            for table in descend(data, (b"minf", b"stbl", b"stsd"), media):
                # The first entry starts after 8 bytes, and its own boxes after 86 more.
                for box in descend(data, (b"clap",), table._replace(start=table.start + 94)):
                    found = _outside_aperture(data[box.start : box.stop], width, height)
    fits = min(found) >= 0 and found.top + found.bottom < height and found.left + found.right < width
    return found if fits else Border()


def is_video(data: bytes, media: Box) -> bool:
    """Whether an `mdia` box is that of a video track."""
    return any(data.startswith(b"vide", box.start + 8) for box in descend(data, (b"hdlr",), media))


def _outside_aperture(clap: bytes, width: int, height: int) -> Border:
    """A `clap` box has four fractions: the width and height to show, and their offsets from the centre."""
    numbers = struct.unpack(">8i", clap[:32].ljust(32, b"\0"))
    if not all(numbers[1::2]):
        return Border()
    wide, tall, across, down = (above / below for above, below in zip(numbers[::2], numbers[1::2]))
    top, left = int((height - tall) / 2 + down), int((width - wide) / 2 + across)
    return Border(top, height - top - round(tall), left, width - left - round(wide))


def descend(data: bytes, path: tuple[bytes, ...], within: Box | None = None, is_mp4: bool = True) -> list[Box]:
    """The boxes at the end of a path of names."""
    found, children = [within or Box(b"", 0, len(data))], boxes if is_mp4 else elements
    for name in path:
        found = [box for parent in found for box in children(data, parent.start, parent.stop) if box.name == name]
    return found


def boxes(data: bytes, at: int, stop: int) -> Iterator[Box]:
    """The boxes of an MP4 that follow each other from `at` on. The last may claim to go past `stop`."""
    while at + 8 <= min(stop, len(data)) and _BOX_NAME.fullmatch(name := data[at + 4 : at + 8]):
        size, start = int.from_bytes(data[at : at + 4], "big"), at + 8
        if size == 1:
            size, start = int.from_bytes(data[start : start + 8], "big"), start + 8
        if size < 8:  # 0 stands for the rest of the file.
            yield Box(name, start, stop)
            return
        at += size
        yield Box(name, start, at)


def elements(data: bytes, at: int, stop: int) -> Iterator[Box]:
    """The elements of a Matroska file that follow each other from `at` on.

    One of unknown size, as a live recording has, reaches to `stop`, and is followed by its contents.
    """
    while at < (end := min(stop, len(data))):
        # A name or a size takes one byte, and one more for each leading zero bit.
        size_at = at + 9 - data[at].bit_length()
        if size_at > at + 4 or size_at >= end or not data[size_at]:
            return
        name, start = data[at:size_at], size_at + 9 - data[size_at].bit_length()
        unknown = (1 << 7 * (start - size_at)) - 1
        size = int.from_bytes(data[size_at:start], "big") & unknown
        yield Box(name, start, stop if size == unknown else start + size)
        if size == unknown:
            at = start
        elif name == SEGMENT:
            return  # What follows is no part of the file.
        else:
            at = start + size
