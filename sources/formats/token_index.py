"""Megatron's `.idx`: a header, each sequence's length, each one's byte offset, and each document's first sequence."""

from __future__ import annotations

import struct
import zlib
from bisect import bisect_right
from itertools import pairwise
from typing import Any

import numpy as np

from shardline.sources.errors import DataError
from shardline.sources.formats.files import File, impostor
from shardline.sources.hashing import Numbers
from shardline.sources.storage import Storage, redact
from shardline.sources.storage.urls import split_query

MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype, sequences, entries for documents
DTYPES = {code: np.dtype(name) for code, name in {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}.items()}
_LOCAL_PAGE, _REMOTE_PAGE = 1 << 12, 1 << 16  # documents
_HELD = 1 << 22  # documents, of all indexes together

Pages = dict[tuple[str, int], Numbers]
"""The pages that a dataset's indexes have read lately."""


def index_url(url: str) -> str | None:
    """Where the index of a `.bin` would be."""
    path, query = split_query(url)
    return f"{path[:-4]}.idx{query}" if path.endswith(".bin") else None


def encode_index(lengths: Numbers, dtype: np.dtype[Any]) -> bytes:
    """The index of documents that are one sequence each."""
    code = next(code for code, each in DTYPES.items() if each == dtype)
    pointers = (np.cumsum(lengths) - lengths) * dtype.itemsize
    tables = lengths.astype("<i4"), pointers.astype("<i8"), np.arange(len(lengths) + 1, dtype="<i8")
    return _HEADER.pack(MAGIC, 1, code, len(lengths), len(lengths) + 1) + b"".join(t.tobytes() for t in tables)


class Index:
    """The documents of one `.bin`. They are read, and checked, a page at a time. Places count tokens."""

    def __init__(self, storage: Storage, url: str, size: int, data: File, pages: Pages) -> None:
        self._storage, self._url, self._data, self._pages = storage, url, data, pages
        self._page_size = _LOCAL_PAGE if storage.is_local(url) else _REMOTE_PAGE
        self._page_starts: dict[int, int] = {}
        head = storage.read(url, 0, min(size, 4096)) if size else b""
        if len(head) < _HEADER.size or not head.startswith(MAGIC):
            raise self._damaged(0, f"it is {impostor(head) or 'not the header of a Megatron index'}".rstrip("."))
        _, version, code, self._sequences, self._entries = _HEADER.unpack_from(head)
        if version != 1:
            raise self._damaged(9, f"its version is {version}, and only 1 is known")
        if code not in DTYPES:
            raise self._damaged(17, f"the dtype's code is {code}, which is not one for token ids")
        self.dtype, self.checksum = DTYPES[code], zlib.crc32(head)
        self._pointers_at, self._entries_at = (_HEADER.size + width * self._sequences for width in (4, 12))
        end = self._entries_at + 8 * self._entries
        if size not in (end, end + self._sequences) or not self._entries:  # A byte for each sequence's mode may follow.
            raise self._damaged(18, f"its counts need a file of {end:,} bytes, and it has {size:,}")
        self.tokens = (data.size or 0) // self.dtype.itemsize
        self._places(max(self._sequences - 1, 0), self._sequences)
        # Sequences after the last document's end are one more.
        is_open = int(self._read(end - 8, 1, "<i8")[0]) != self._sequences
        self.documents: int = self._entries - 1 + is_open

    def _damaged(self, offset: int, cause: str) -> DataError:
        return DataError(
            f"{redact(self._url)}, byte {offset:,}: {cause}. Copy it and its .bin again, or pass idx=False and "
            "dtype= to read the .bin alone."
        )

    def _read(self, offset: int, count: int, dtype: str) -> Numbers:
        size = count * np.dtype(dtype).itemsize
        self._storage.limits.check("member_bytes", size, f"{redact(self._url)}, byte {offset:,}")
        if len(data := self._storage.read(self._url, offset, offset + size) if size else b"") < size:
            raise self._damaged(offset + len(data), "it is cut short")
        return np.frombuffer(data, dtype).astype(np.int64)

    def _places(self, first: int, beyond: int) -> Numbers:
        """Where these sequences start, and the last ends. They must follow each other, and fill the `.bin`."""
        size, at, is_last = self._data.size or 0, self._pointers_at + 8 * first, beyond == self._sequences
        lengths = self._read(_HEADER.size + 4 * first, beyond - first, "<i4") * self.dtype.itemsize
        pointers = np.append(self._read(at, beyond - first + (not is_last), "<i8"), np.full(int(is_last), size))
        if is_last and (end := int(pointers[-2]) + int(lengths[-1]) if len(lengths) else size * bool(first)) != size:
            raise self._damaged(at, f"its tokens end at byte {end:,}, but {self._data.name} has {size:,} bytes")
        wrong = (pointers < 0) | (pointers > size) | (pointers % self.dtype.itemsize != 0)
        wrong[:-1] |= (np.diff(pointers) != lengths) | (lengths < 0)
        wrong[0] |= not first and pointers[0] != 0
        if wrong.any():
            bad = int(wrong.argmax())
            raise self._damaged(at + 8 * bad, f"the offset and the length of sequence {first + bad:,} do not fit")
        places: Numbers = pointers // self.dtype.itemsize
        return places

    def _edges(self, first: int, beyond: int) -> Numbers:
        at, stored = self._entries_at + 8 * first, min(beyond + 1, self._entries)
        entries = np.append(self._read(at, stored - first, "<i8"), np.full(beyond + 1 - stored, self._sequences))
        wrong = (entries < 0) | (entries > self._sequences) | (np.diff(entries, prepend=0) < 0)
        wrong[0] |= not first and entries[0] != 0
        if wrong.any():
            bad = int(wrong.argmax())
            raise self._damaged(at + 8 * bad, f"document {first + bad:,} cannot start at sequence {entries[bad]:,}")
        edges: Numbers = self._places(int(entries[0]), int(entries[-1]))[entries - entries[0]]
        return edges

    def _page(self, number: int) -> Numbers:
        """Where each document of a page starts, and the last ends."""
        if (edges := self._pages.get((self._url, number))) is None:
            first = number * self._page_size
            edges = self._edges(first, min(first + self._page_size, self.documents))
            if len(self._pages) * self._page_size >= _HELD:
                self._pages.clear()
            self._pages[self._url, number] = edges
        return edges

    def _page_start(self, number: int) -> int:
        if number not in self._page_starts:
            self._page_starts[number] = int(self._edges(number * self._page_size, number * self._page_size)[0])
        return self._page_starts[number]

    def spans(self, rows: Numbers) -> tuple[Numbers, Numbers]:
        """Where these documents, which ascend, start and stop."""
        pages, within = np.divmod(rows, self._page_size)
        spans, cuts = np.empty((2, len(rows)), np.int64), np.flatnonzero(np.diff(pages, prepend=-1, append=-1))
        for first, beyond in pairwise(cuts):
            spans[:, first:beyond] = self._page(int(pages[first]))[within[first:beyond] + np.array([[0], [1]])]
        return spans[0], spans[1]

    def starts_in(self, start: int, stop: int) -> Numbers:
        """The places from `start` up to `stop` at which a document starts."""
        pages, found = range(-(-self.documents // self._page_size)), []
        for number in pages[bisect_right(pages, start, 1, key=self._page_start) - 1 :]:
            edges = self._page(number)
            found.append(edges[edges.searchsorted(start) : edges.searchsorted(stop)])
            if edges[-1] >= stop:
                break
        return np.concatenate(found)
