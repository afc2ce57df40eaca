"""The stored form of an index of byte offsets: a sidecar for each file, and a manifest for each folder.

Both begin with 8 magic bytes and a version of 4. All numbers are little-endian.

A manifest goes on with zlib-compressed JSON, which maps file names to entries, and ends with a CRC-32 of all that.

A sidecar goes on with its `Entry` and a CRC-32, and then has a page for each `PAGE` samples: the offset of the first
in 8 bytes, the distance from each to the next in `width` bytes, and a CRC-32 that starts from the entry's `tag` plus
the page's number. The last sample reaches to the end of its own bytes. So any page is found without a table.
"""

from __future__ import annotations

import json
import struct
import zlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from shardline.sources.errors import StaleIndexError
from shardline.sources.hashing import Numbers
from shardline.sources.shards.sidecar import REINDEX, sealed

# Patterns such as data/* pass over names that end in .index.
MANIFEST, SUFFIX = "shardline-offsets.index", ".offsets.index"
MANIFEST_MAGIC, _SIDECAR_MAGIC = b"SHLOFFMA", b"SHLOFFSE"
VERSION = 1
PAGE = 4096

_START, _ENTRY = struct.Struct("<8sI"), struct.Struct("<QQIIIB?")
HEADER_BYTES = _START.size + _ENTRY.size + 4
_MAX_INFLATED = 1 << 30


class NewerIndexError(StaleIndexError):
    """Unlike a damaged index, this one must not be replaced."""


class Entry(NamedTuple):
    """What is known of an indexed file without reading its sidecar.

    Attributes:
        size: Its bytes as stored, or 0 if the storage does not tell.
        checksum: Of its first bytes.
        framing: A checksum of the format, and of the options that decide where samples lie.
        tag: A checksum of all its offsets.
        width: The bytes in which the sidecar holds a sample's length.
        plain: Whether it can be read from any offset.
    """

    samples: int
    size: int
    checksum: int
    framing: int
    tag: int
    width: int
    plain: bool

    def page_start(self, number: int) -> int:
        """Where a page begins in the sidecar, which is where the one before it ends."""
        return HEADER_BYTES + 12 * number + self.width * min(number * PAGE, self.samples)

    @property
    def pages(self) -> int:
        return -(-self.samples // PAGE)


def _damaged(where: str) -> StaleIndexError:
    return StaleIndexError(f"{where} is damaged, or belongs to another index. {REINDEX}")


def _body(data: bytes, magic: bytes, where: str) -> bytes:
    if len(data) < _START.size + 4 or not data.startswith(magic) or data != sealed(data[:-4]):
        raise _damaged(where)
    if (version := _START.unpack_from(data)[1]) != VERSION:
        raise NewerIndexError(f"{where} has format version {version}. Upgrade shardline, or pass index=False.")
    return data[_START.size : -4]


def encode_manifest(entries: Mapping[str, Entry]) -> bytes:
    return sealed(_START.pack(MANIFEST_MAGIC, VERSION) + zlib.compress(json.dumps(entries, sort_keys=True).encode()))


def decode_manifest(data: bytes, where: str) -> dict[str, Entry]:
    body = _body(data, MANIFEST_MAGIC, where)
    try:
        listed = json.loads(zlib.decompressobj().decompress(body, _MAX_INFLATED))
        entries = {name: Entry(*_ENTRY.unpack(_ENTRY.pack(*numbers))) for name, numbers in listed.items()}
    except (zlib.error, struct.error, ValueError, TypeError, AttributeError, RecursionError):
        raise _damaged(where) from None
    # The planner allocates by these counts.
    if any(e.width not in (1, 2, 4, 8) or e.samples > (e.size if e.plain else 1 << 40) for e in entries.values()):
        raise _damaged(where)
    return entries


def header(entry: Entry) -> bytes:
    """The first `HEADER_BYTES` of a sidecar."""
    return sealed(_START.pack(_SIDECAR_MAGIC, VERSION) + _ENTRY.pack(*entry))


def decode_header(data: bytes, where: str) -> Entry:
    if len(body := _body(data, _SIDECAR_MAGIC, where)) != _ENTRY.size:
        raise _damaged(where)
    return Entry(*_ENTRY.unpack(body))


def decode_page(data: bytes, entry: Entry, number: int, where: str) -> Numbers:
    """The offsets of a page's samples, and then one more."""
    size = entry.page_start(number + 1) - entry.page_start(number)
    if len(data) != size or data != sealed(data[:-4], entry.tag + number):
        raise _damaged(where)
    steps = np.concatenate([np.frombuffer(data, "<i8", 1), np.frombuffer(data[8:-4], f"<u{entry.width}").astype("i8")])
    return np.cumsum(steps)


class Builder:
    """Collects a file's offsets, in a byte or two for each."""

    def __init__(self) -> None:
        self.samples, self.tag, self.width = 0, 0, 1
        self._pages: list[tuple[int, Numbers]] = []
        self._open: list[int] = []

    def add(self, offsets: list[int]) -> None:
        self.samples += len(offsets)
        self._open += offsets
        while len(self._open) > PAGE:
            self._close_page()

    def end(self, stop: int) -> None:
        """Say where the last sample ends."""
        if self._open:
            self._open.append(stop)
            self._close_page()

    def _close_page(self) -> None:
        offsets = np.array(self._open[: PAGE + 1], "<i8")
        lengths = np.diff(offsets)
        lengths = lengths.astype(np.min_scalar_type(int(lengths.max())))
        self.tag, self.width = zlib.crc32(offsets.tobytes(), self.tag), max(self.width, lengths.itemsize)
        self._pages.append((self._open[0], lengths))
        del self._open[:PAGE]

    def pages(self) -> Iterator[bytes]:
        for number, (first, lengths) in enumerate(self._pages):
            yield sealed(first.to_bytes(8, "little") + lengths.astype(f"<u{self.width}").tobytes(), self.tag + number)
