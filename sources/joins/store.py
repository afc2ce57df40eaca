"""The alignment as a file: a table's columns in the order of the samples. Numbers are little-endian.

    header     "SHLALIGN", u32 version
    columns    one after another, each as its pages and then its directory
    footer     JSON, compressed with zlib
    trailer    u64 offset of the footer, u32 its CRC-32, "SHLALIGN"

A page is an Arrow IPC record batch of one column, of about 32 kB. It holds successive samples of one part, and a
column's pages follow each other without gaps. A directory has a u64 digest of each part's values, then u32 rows,
u32 bytes and u32 CRC-32 for each page, and then the column's type as an Arrow IPC schema. The column "\\0present"
tells which samples have a row. If the table is other shards, "\\0place" tells where each sample's fields lie.

With many=True there is a further column, "\\0rows", with the number of each sample's rows. It and "\\0present" have a
value for each sample, and the other columns one for each row: a sample's rows in the table's order, or one null.

The footer holds no URL. Its entries are:

    columns    for each name: the offsets of its pages, of its directory and of its end; the number of its pages;
               and the directory's CRC-32
    parts      lists with an entry for each part: `names` (the last `depth` names of its path), `samples`, `missing`,
               `marks` (a fingerprint of its ids), `versions` (of its file, if only reading tells the ids) and
               `tables` (the number of the table file that it is paired with, or -1; the list is null if all were
               matched at once); with many=True also `rows`, the values that it has in the other columns
    tables     for each table file: its name, size, version and the SHA-256 of its content, cut to 16 bytes
    options    `on`, `match`, `duplicates` ("all" with many=True), and `all`: whether it has every column of the table
"""

from __future__ import annotations

import json
import struct
import zlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardline.sources.errors import DataError, StaleIndexError
from shardline.sources.extras import require
from shardline.sources.hashing import Numbers
from shardline.sources.joins.digests import digest_of
from shardline.sources.joins.spool import schema_of, serialized

VERSION = 1
PRESENT, ROWS = "\0present", "\0rows"
REALIGN = "Delete it, and it is made again, or pass another stored=."

_MAGIC = b"SHLALIGN"
_HEADER, _TRAILER = struct.Struct("<8sI"), struct.Struct("<QI8s")
_PAGE_BYTES = 32 << 10

Read = Callable[[int, int], bytes]


class Writer:
    """Writes an alignment from its start to its end, holding one part of one column at a time."""

    def __init__(self, write: Callable[[Any], object]) -> None:
        self._write, self._size = write, 0
        self._columns: dict[str, list[int]] = {}
        self._append(_HEADER.pack(_MAGIC, VERSION))

    def _append(self, data: bytes) -> None:
        self._write(data)
        self._size += len(data)

    def add(self, name: str, kind: Any, arrays: Iterable[Any]) -> None:
        """Write a column, given as an array of the type `kind` for each part."""
        start, digests, records = self._size, [], []
        for array in arrays:
            digests.append(digest_of(array))
            step = max(1, _PAGE_BYTES * len(array) // max(array.nbytes, 1))
            pages = [serialized(array.slice(at, step)) for at in range(0, len(array), step)]
            if any(len(page) >> 32 for page in pages):
                raise DataError(f"The column {name!r} has a value of over 4 GB. Leave it out with columns=.")
            for number, page in enumerate(pages):
                records.append(struct.pack("<III", min(step, len(array) - number * step), len(page), zlib.crc32(page)))
            self._append(b"".join(pages))
        directory = b"".join([np.array(digests, "<u8").tobytes(), *records, schema_of(kind).serialize()])
        self._columns[name] = [start, self._size, self._size + len(directory), len(records), zlib.crc32(directory)]
        self._append(directory)

    def finish(self, facts: dict[str, Any]) -> None:
        """Write the footer, with `facts` beside the columns."""
        footer = zlib.compress(json.dumps(facts | {"columns": self._columns}).encode())
        self._append(footer + _TRAILER.pack(self._size, zlib.crc32(footer), _MAGIC))


def damaged(name: str, offset: int) -> StaleIndexError:
    return StaleIndexError(f"The alignment {name} is damaged or cut short near byte {offset:,}. {REALIGN}")


def read_footer(read: Read, size: int, name: str) -> dict[str, Any]:
    """The footer of the alignment `name`, which has `size` bytes."""
    header = read(0, min(size, _HEADER.size))
    if not header.startswith(_MAGIC):
        raise StaleIndexError(
            f"{name} is not an alignment, or its start is damaged, and it is left as it is. stored= names a file that "
            "shardline writes: pass a name that is not in use."
        )
    if size < _HEADER.size + _TRAILER.size or len(header) < _HEADER.size:
        raise damaged(name, size)
    if (version := _HEADER.unpack(header)[1]) != VERSION:
        raise StaleIndexError(
            f"The alignment {name} has format version {version}. Upgrade shardline, or pass another stored=."
        )
    end = size - _TRAILER.size
    start, crc, magic = _TRAILER.unpack(read(end, size).ljust(_TRAILER.size))
    if magic != _MAGIC or start >= end or zlib.crc32(footer := read(start, end)) != crc:
        raise damaged(name, end)
    facts: dict[str, Any] = json.loads(zlib.decompress(footer))
    return facts


class Directory(NamedTuple):
    """Where a column's pages lie.

    Attributes:
        digests: Of each part's values.
        firsts: The number of each page's first sample, counted through all parts, and then that of all samples.
        offsets: Where each page starts, and then where the last one ends.
    """

    schema: Any
    digests: NDArray[np.uint64]
    firsts: Numbers
    offsets: Numbers
    crcs: NDArray[np.uint32]


def read_directory(read: Read, footer: dict[str, Any], column: str, name: str) -> Directory:
    pyarrow, parts = require("pyarrow", "parquet"), len(footer["parts"]["samples"])
    first, start, stop, pages, crc = footer["columns"][column]
    if zlib.crc32(data := read(start, stop)) != crc:
        raise damaged(name, start)
    rows, sizes, crcs = np.frombuffer(data, "<u4", 3 * pages, 8 * parts).reshape(pages, 3).T
    firsts, offsets = (np.concatenate([[0], np.cumsum(each, dtype=np.int64)]) for each in (rows, sizes))
    schema = pyarrow.ipc.read_schema(pyarrow.py_buffer(data[8 * parts + 12 * pages :]))
    return Directory(schema, np.frombuffer(data, "<u8", parts), firsts, offsets + first, crcs)
