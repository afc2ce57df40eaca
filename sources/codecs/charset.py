"""Tell which Unicode encoding some bytes are in, and read them."""

from __future__ import annotations

import codecs
import re

from shardline.sources.errors import DataError

# UTF-32 comes first because its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
_NOT_UTF8 = re.compile("[\x01-\x08\ufffd]")
SNIFF_BYTES = 4096


def sniff_charset(head: bytes) -> tuple[str, int]:
    """The encoding of a text that starts with `head`, and the length of its byte order mark."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding, len(mark)
    head = head[:SNIFF_BYTES]
    if b"\0" not in head or len(head) % 2:
        return "utf-8", 0
    # Unmarked UTF-16 shows in the zero high bytes of Latin letters or, in other scripts, of white space.
    for encoding, low, high in (("utf-16-le", head[::2], head[1::2]), ("utf-16-be", head[1::2], head[::2])):
        if high.count(0) <= 2 * low.count(0):
            continue
        spaces = sum(pair in ((10, 0), (13, 0), (32, 0)) for pair in zip(low, high))
        if high.count(0) * 2 > len(high) or (spaces and _NOT_UTF8.search(head.decode(errors="replace")[:-1])):
            return encoding, 0
    return "utf-8", 0


def decode_text(data: bytes) -> str:
    """Read UTF-8, UTF-16 or UTF-32, without the byte order mark."""
    encoding, mark = sniff_charset(data)
    try:
        return data[mark:].decode(encoding)
    except UnicodeDecodeError as error:
        raise DataError(
            f"The text is not {encoding.upper()}: byte {mark + error.start} is "
            f"0x{error.object[error.start]:02x}. If it is in an older encoding such as Windows-1252, save "
            "it as UTF-8, or give the field a decoder of its own: lambda data: data.decode('cp1252')"
        ) from None
