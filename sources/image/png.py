"""A PNG's chunks: the metadata that Pillow finds only after decoding, refuses for its size, or misreads."""

from __future__ import annotations

import re
import struct
import zlib
from collections.abc import Iterator

from shardline.sources.image import orientation
from shardline.sources.limits import Limits

_TEXT = (b"tEXt", b"zTXt", b"iTXt")
_XMP = b"XML:com.adobe.xmp"
# ImageMagick's way to store EXIF: three lines of heading, and then hexadecimal digits.
_EXIF_IN_HEX = b"Raw profile type exif"
_LONGEST_KEYWORD = 79
_HEAD = struct.Struct(">I4s")


def _chunks(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    """Each whole chunk's type, and where its body starts and ends. 8 bytes precede a body and 4 follow."""
    at = 8
    while at + 12 <= len(data):
        length, kind = _HEAD.unpack_from(data, at)
        if kind == b"IEND" or at + 12 + length > len(data):
            return
        yield kind, at + 8, at + 8 + length
        at += 12 + length


def _text(kind: bytes, body: bytes, limits: Limits) -> bytes:
    """A text chunk's value, given what follows its keyword. It is empty if the chunk is broken."""
    if kind == b"tEXt":
        return body
    packed = body[1:] if kind == b"zTXt" else body[2:].split(b"\0", 2)[-1]
    if kind == b"iTXt" and body[:1] == b"\0":
        return packed
    try:
        text = zlib.decompressobj().decompress(packed, limits.header_bytes + 1)
    except zlib.error:
        return b""
    limits.check("header_bytes", len(text), "The bytes so far of a PNG's compressed XMP or EXIF")
    return text


def read_orientation(data: bytes, limits: Limits) -> int:
    """The orientation, whether it is stored before the pixels or after them."""
    exif, texts = None, {}
    for kind, start, end in _chunks(data):
        if kind == b"eXIf":
            exif = b"Exif\0\0" + data[start:end]
        elif kind in _TEXT:
            keyword = bytes(data[start : min(end, start + _LONGEST_KEYWORD + 1)]).partition(b"\0")[0]
            if keyword in (_XMP, _EXIF_IN_HEX, b"exif"):
                texts[keyword] = kind, bytes(data[start + len(keyword) + 1 : end])
    if exif is None and b"exif" in texts:
        exif = _text(*texts[b"exif"], limits)
    elif exif is None and _EXIF_IN_HEX in texts:
        digits = _text(*texts[_EXIF_IN_HEX], limits).split(b"\n", 3)[-1]
        try:
            exif = bytes.fromhex(digits.decode())
        except ValueError:
            exif = None
    tag = orientation.in_exif(exif)
    return orientation.choose(tag, _text(*texts[_XMP], limits) if tag is None and _XMP in texts else None)


def without_profile_and_text(data: bytes) -> bytes:
    """The same picture. What is taken out is never inflated."""
    kept, at = [], 0
    for kind, start, end in _chunks(data):
        if kind == b"iCCP" or kind in _TEXT:
            kept.append(data[at : start - 8])
            at = end + 4
    return b"".join([*kept, data[at:]])


def transparent_grey(data: bytes) -> int | None:
    """Of a PNG with 2 or 4 bits of grey, the transparent one on Pillow's scale of 0 to 255."""
    if data[24:26] in (b"\x02\0", b"\x04\0"):
        for kind, start, end in _chunks(data):
            if kind == b"tRNS" and end - start >= 2:
                white = (1 << data[24]) - 1
                return (data[start + 1] & white) * 255 // white
    return None


def is_deep_colour(data: bytes) -> bool:
    """Whether this is a PNG with several channels of 16 bits."""
    return data[:4] == b"\x89PNG" and data[24:26] in (b"\x10\x02", b"\x10\x04", b"\x10\x06")


def has_transparent_colour(data: bytes) -> bool:
    """Whether a PNG names values that are transparent."""
    return any(kind == b"tRNS" for kind, _, _ in _chunks(data))


def sizes_within(data: bytes) -> Iterator[tuple[int, int]]:
    """The (width, height) of each PNG that a file, such as an icon, holds."""
    for found in re.finditer(rb"(?s)\x89PNG\r\n\x1a\n....IHDR(.{8})", data):
        yield struct.unpack(">II", found[1])
