"""Cut bytes into lines, in any encoding, keeping each line's offset. LF, CRLF and CR end a line."""

from __future__ import annotations

import codecs
import io
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardline.sources.codecs.charset import sniff_charset
from shardline.sources.errors import UsageError
from shardline.sources.formats.content import CHUNK_BYTES

_WIDE = {"utf-16-le": "<u2", "utf-16-be": ">u2", "utf-32-le": "<u4", "utf-32-be": ">u4"}


class Charset(NamedTuple):
    """A file's encoding, and the length of its byte order mark."""

    encoding: str
    mark: int

    @property
    def unit(self) -> int:
        """The bytes in a newline."""
        return np.dtype(_WIDE.get(self.encoding, "u1")).itemsize


class Lines(NamedTuple):
    """Successive lines with their endings, the offset of the first, and the offset after the last.

    Attributes:
        unfinished: How many bytes of the next line have been read.
    """

    lines: list[bytes]
    start: int
    stop: int
    unfinished: int = 0


def normal_encoding(encoding: str | None) -> str | None:
    """The usual name of the user's encoding."""
    if encoding is None:
        return None
    try:
        name = codecs.lookup(encoding).name.removesuffix("-sig")
        if name.startswith(("utf-16", "utf-32")) or "\r\n".encode(name) == b"\r\n":
            return name
    except LookupError:
        raise UsageError(f"Unknown encoding {encoding!r}. Try 'utf-8', 'cp1252' or 'utf-16'.") from None
    raise UsageError(f"Text in {encoding!r} cannot be cut into lines by its bytes. Save it as UTF-8.")


def choose_charset(head: bytes, encoding: str | None) -> Charset:
    """A byte order mark decides first, then the user's `encoding`, then the look of `head`."""
    found = Charset(*sniff_charset(head))
    if found.mark or encoding is None or found.encoding.startswith(encoding):
        return found
    return Charset(encoding + "-le" if encoding in ("utf-16", "utf-32") else encoding, 0)


def split_lines(chunks: Iterator[bytes], offset: int, charset: Charset) -> Iterator[Lines]:
    """The lines of `chunks`, which start at `offset`. The last line so far waits for what follows it."""
    held: list[bytes] = []
    size = searched = 0
    for chunk in chunks:
        held.append(chunk)
        size += len(chunk)
        # Searching a long line again only when it has doubled keeps the cost linear.
        if size and (searched < CHUNK_BYTES or size >= 2 * searched):
            lines = _split(b"".join(held), charset)
            held = [lines.pop()]
            searched = len(held[0])
            yield Lines(lines, offset, offset + size - searched, searched)
            offset, size = offset + size - searched, searched
    if size:
        yield Lines(_split(b"".join(held), charset), offset, offset + size)


def _split(data: bytes, charset: Charset) -> list[bytes]:
    if charset.encoding not in _WIDE:
        # readlines() is several times faster, but knows only LF.
        return data.splitlines(keepends=True) if b"\r" in data else io.BytesIO(data).readlines()
    unit = charset.unit
    units = np.frombuffer(data, _WIDE[charset.encoding], len(data) // unit)
    ends = (units[:-1] == 10) | ((units[:-1] == 13) & (units[1:] != 10))
    edges = [0, *((np.flatnonzero(ends) + 1) * unit).tolist(), len(data)]
    return [data[start:stop] for start, stop in itertools.pairwise(edges)]
