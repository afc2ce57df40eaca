"""The index of one shard, as bytes. docs/indexing.md gives the format."""

from __future__ import annotations

import hashlib
import struct
import zlib
from collections.abc import Sequence
from typing import NamedTuple

from shardline.sources.errors import DataError, StaleIndexError

SUFFIX = ".shardline.index"
VERSION = 1
PAGE = 32  # samples: few enough that a block fetches little beyond its own
COMPRESSED, CHECKSUMS, INDIRECT = 1, 2, 4
UNINDEXED = 8  # only in a manifest: the shard exists, but has no sidecar
OFFSETS, KEYS, MEMBERS = range(3)  # the kinds of page
REINDEX = "Rebuild the index (shardline index --overwrite URLS), or pass index=False."

_MAGIC = b"SHLINDEX"
_HEADER = struct.Struct("<8sIIQQQI")
_POINTERS = struct.Struct("<QQIQI")
_COLUMN = struct.Struct(f"<{PAGE + 1}I")
_MEMBER = struct.Struct("<BQQI")
MEMBER_DTYPE = [("slot", "u1"), ("offset", "<u8"), ("size", "<u8"), ("crc", "<u4")]
_WORD = struct.Struct("<I")
_MAX_INFLATED = 256 << 20
HEADER_BYTES = _HEADER.size + 4
PAGE_BYTES = _POINTERS.size + 2 * _COLUMN.size + 4


class Entry(NamedTuple):
    """What a manifest holds about one shard.

    Attributes:
        name: The shard's file name.
        samples: How many samples it holds.
        size: Its bytes as stored.
        flags: Bits for "compressed", "has content checksums" and "has links or sparse members".
        mark: A checksum of all its keys.
        tag: A fingerprint of its sidecar's content.
    """

    name: str
    samples: int
    size: int
    flags: int
    mark: int
    tag: int


class Member(NamedTuple):
    """Where a field's bytes lie in the uncompressed tar, and their CRC-32 or 0."""

    field: str
    offset: int
    size: int
    crc: int


def _terminated(names: Sequence[str]) -> bytes:
    return ("\0".join(names) + "\0").encode("utf-8", "surrogateescape") if len(names) else b""


def extend_mark(mark: int, keys: Sequence[str]) -> int:
    """The running checksum of a shard's keys after `keys`. One call checks any run of samples."""
    return zlib.crc32(_terminated(keys), mark)


def _seed(tag: int, kind: int, number: int) -> int:
    return (tag + 3 * number + kind) & 0xFFFFFFFF


def sealed(body: bytes, seed: int = 0) -> bytes:
    """`body`, followed by its checksum."""
    return body + _WORD.pack(zlib.crc32(body, seed & 0xFFFFFFFF))


def _is_sealed(data: bytes, seed: int = 0) -> bool:
    return data[-4:] == _WORD.pack(zlib.crc32(data[:-4], seed))


def _deflate(data: bytes) -> bytes:
    packer = zlib.compressobj(1, zlib.DEFLATED, -12, 4)  # small tables: setting up costs more than a page
    return packer.compress(data) + packer.flush()


class Builder:
    """Collects a shard's samples in order, and holds them compressed."""

    def __init__(self) -> None:
        self.samples = 0
        self._hash = hashlib.blake2b(digest_size=8)
        self._pages: list[tuple[int, bytes, bytes, bytes]] = []
        self._keys: list[str] = []
        self._members: list[bytes] = []
        self._fields: list[str] = []
        self._offsets: list[int] = []
        self._mark = 0

    def add(self, key: str, start: int, stop: int, members: Sequence[tuple[str, int, int, int]]) -> None:
        """Take the sample in [start, stop), which begins where the one before it ended."""
        slot = len(self._keys)
        if not slot:
            self._offsets = [start]
        self._keys.append(key)
        self._offsets.append(stop)
        for field, offset, size, crc in members:
            self._fields.append(field)
            self._members.append(_MEMBER.pack(slot, offset, size, crc))
        if slot + 1 == PAGE:
            self._close_page()

    def _close_page(self) -> None:
        self.add_page(self._keys, self._offsets, b"".join(self._members), self._fields)
        self._keys, self._members, self._fields = [], [], []

    def add_page(self, keys: list[str], offsets: list[int], records: bytes, fields: list[str]) -> None:
        """In place of `add`: take `PAGE` samples, or the last ones. `records` are of `MEMBER_DTYPE`."""
        base, names, mark = offsets[0], _terminated(keys), self._mark
        marks = [mark] + [mark := zlib.crc32(key + b"\0", mark) for key in names.split(b"\0")[:-1]]
        blocks = [(offset - base) >> 9 for offset in offsets]
        if blocks[-1] >> 32 or len(marks) != len(blocks):
            raise DataError(f"The samples from {keys[0]!r} on cannot be indexed: 2 TiB in {PAGE}, or a NUL in a key.")
        spare = PAGE - len(keys)
        columns = _COLUMN.pack(*blocks, *blocks[-1:] * spare) + _COLUMN.pack(*marks, *marks[-1:] * spare)
        members = _WORD.pack(len(fields)) + records + _terminated(fields)
        self._hash.update(base.to_bytes(8, "little") + columns + names + members)
        self._pages.append((base, columns, _deflate(names), _deflate(members)))
        self._mark = marks[-1]
        self.samples += len(keys)

    def finish(self, name: str, size: int, flags: int) -> tuple[Entry, bytes]:
        """The shard's entry and its sidecar."""
        if self._keys:
            self._close_page()
        self._hash.update(struct.pack("<QI", size, flags))
        tag = int.from_bytes(self._hash.digest(), "little")
        keys = [sealed(page[2], _seed(tag, KEYS, n)) for n, page in enumerate(self._pages)]
        members = [sealed(page[3], _seed(tag, MEMBERS, n)) for n, page in enumerate(self._pages)]
        keys_at = HEADER_BYTES + PAGE_BYTES * len(self._pages)
        members_at = keys_at + sum(map(len, keys))
        out = [sealed(_HEADER.pack(_MAGIC, VERSION, flags, self.samples, size, tag, self._mark))]
        for n, (base, columns, _, _) in enumerate(self._pages):
            pointers = _POINTERS.pack(base, keys_at, len(keys[n]), members_at, len(members[n]))
            out.append(sealed(pointers + columns, _seed(tag, OFFSETS, n)))
            keys_at += len(keys[n])
            members_at += len(members[n])
        return Entry(name, self.samples, size, flags, self._mark, tag), b"".join(out + keys + members)


def parse_header(data: bytes, name: str, where: str) -> Entry:
    """The entry of the shard `name`, from the first `HEADER_BYTES` of its sidecar at `where`."""
    if len(data) != HEADER_BYTES or not data.startswith(_MAGIC) or not _is_sealed(data):
        raise StaleIndexError(f"{where} is damaged, or is not a shardline index. {REINDEX}")
    _, version, flags, samples, size, tag, mark = _HEADER.unpack_from(data)
    if version != VERSION:
        raise StaleIndexError(f"{where} has format version {version}. Upgrade shardline, or pass index=False.")
    return Entry(name, samples, size, flags, mark, tag)


def is_sound(page: bytes, tag: int, kind: int, number: int) -> bool:
    """Whether `page` is undamaged, and is that page of the sidecar with that tag."""
    return len(page) > 4 and _is_sealed(page, _seed(tag, kind, number))


def offset_at(page: bytes, slot: int) -> int:
    """Where the page's sample `slot` begins, which is where the one before it ends."""
    blocks: int = _WORD.unpack_from(page, _POINTERS.size + 4 * slot)[0]
    return int.from_bytes(page[:8], "little") + 512 * blocks


def mark_at(page: bytes, slot: int) -> int:
    """The running checksum of all the shard's keys before the page's sample `slot`."""
    mark: int = _WORD.unpack_from(page, _POINTERS.size + _COLUMN.size + 4 * slot)[0]
    return mark


def pointer(page: bytes, kind: int) -> tuple[int, int]:
    """The byte range, in the sidecar, of the keys or the members of an offset page's samples."""
    start, length = _POINTERS.unpack_from(page)[2 * kind - 1 : 2 * kind + 1]
    return start, start + length


def _inflate(page: bytes) -> bytes:
    inflater = zlib.decompressobj(-15)
    try:
        data = inflater.decompress(page[:-4], _MAX_INFLATED)
    except zlib.error as error:
        raise ValueError(str(error)) from None
    if not inflater.eof:
        raise ValueError("the page is cut short or too large")
    return data


def _names(data: bytes, count: int) -> list[str]:
    names = data.decode("utf-8", "surrogateescape").split("\0")[:-1]
    if len(names) != count:
        raise ValueError(f"{len(names)} names in place of {count}")
    return names


def parse_keys(page: bytes, samples: int) -> list[str]:
    """The keys of a page's samples. Raises `ValueError` if it is malformed."""
    return _names(_inflate(page), samples)


def parse_members(page: bytes, samples: int) -> list[list[Member]]:
    """The members of each of a page's samples. Raises `ValueError` if it is malformed."""
    data = _inflate(page)
    count = int.from_bytes(data[:4], "little")
    end = 4 + count * _MEMBER.size
    fields = _names(data[end:], count)
    members: list[list[Member]] = [[] for _ in range(samples)]
    for field, (slot, offset, size, crc) in zip(fields, _MEMBER.iter_unpack(data[4:end])):
        if slot >= samples:
            raise ValueError("a member belongs to no sample")
        members[slot].append(Member(field, offset, size, crc))
    return members
