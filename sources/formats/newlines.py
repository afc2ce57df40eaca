"""Cut bytes into lines, in any encoding, keeping each line's offset. LF, CRLF and CR end a line."""

from __future__ import annotations

import codecs
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardline.sources.codecs.charset import sniff_charset
from shardline.sources.errors import DataError, UsageError
from shardline.sources.formats import _lines
from shardline.sources.formats.content import CHUNK_BYTES
from shardline.sources.hashing import Numbers

_WIDE = {"utf-16-le": 2, "utf-16-be": 2, "utf-32-le": 4, "utf-32-be": 4}


class Charset(NamedTuple):
    """A file's encoding, and the length of its byte order mark."""

    encoding: str
    mark: int

    @property
    def unit(self) -> int:
        """The bytes in a newline."""
        return _WIDE.get(self.encoding, 1)


class Lines(NamedTuple):
    """Successive lines, with their endings, in one piece: most are parsed without being cut apart.

    Attributes:
        edges: Each line's offset in the file, and then the offset after the last.
        unfinished: How many bytes of the next line have been read.
    """

    data: bytes
    edges: Numbers
    unfinished: int = 0

    @property
    def stop(self) -> int:
        return int(self.edges[-1])

    def only(self, first: int, last: int) -> Lines:
        """The lines numbered from `first` up to `last`."""
        edges = self.edges[first : last + 1]
        return Lines(self.data[edges[0] - self.edges[0] : edges[-1] - self.edges[0]], edges)

    def each(self) -> list[bytes]:
        places = (self.edges - self.edges[0]).tolist()
        return [self.data[start:stop] for start, stop in itertools.pairwise(places)]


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
            data = b"".join(held)
            starts = _line_starts(data, charset)
            whole = int(starts[-1])
            held = [data[whole:]]
            size = searched = size - whole
            yield Lines(data[:whole], starts + offset, size)
            offset += whole
    if size:
        data = b"".join(held)
        yield Lines(data, np.append(_line_starts(data, charset), size) + offset)


def whole_lines(data: bytes, offset: int, start: int, charset: Charset, size: int | None) -> Lines:
    """The lines from `start` on in `data`, which lies at `offset` in a file of `size` bytes.

    `data` must hold the character before `start`, by which it is checked that a line begins there.
    """
    endings = tuple(ending.encode(charset.encoding) for ending in "\n\r")
    before, data = data[: start - offset], data[start - offset :]
    begins = start == charset.mark or before.endswith(endings)
    if not begins or not (start + len(data) == size or data.endswith(endings)):
        raise DataError("Its lines end in other places.")
    return Lines(data, np.append(_line_starts(data, charset), len(data)) + start)


def _line_starts(data: bytes, charset: Charset) -> Numbers:
    unit = charset.unit
    return np.frombuffer(_lines.starts(data, unit, unit - 1 if charset.encoding.endswith("-be") else 0), np.int64)
