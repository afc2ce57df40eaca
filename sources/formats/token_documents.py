"""Token files as whole documents: counted by their `.idx`, or else found by the token that ends or starts each."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline.sources.catalog import Reading, Run
from shardline.sources.errors import DataError
from shardline.sources.extras import require
from shardline.sources.formats.base import FileCatalog
from shardline.sources.formats.content import Content
from shardline.sources.formats.spans import Piece
from shardline.sources.formats.token_blocks import TOKENS
from shardline.sources.formats.token_file import TokenFile
from shardline.sources.hashing import Numbers
from shardline.sources.storage import Storage

PART_TOKENS = 1 << 21  # This fixes the order.


def _documents(found: TokenFile, ids: NDArray[Any], place: int, starts: Numbers, stops: Numbers) -> list[Any]:
    """Samples cut from `ids`, which lie in the file from `place` on."""
    is_sound = found.holds_ids(ids)
    return [
        {TOKENS: ids[start:stop].astype(np.int64)}
        if is_sound or found.holds_ids(ids[start:stop])
        else found.wrong_id(ids[start:stop], place + start)
        for start, stop in zip(starts.tolist(), stops.tolist())
    ]


class IndexedDocuments(FileCatalog):
    """Every file has an index. The column "tokens" has each document's length."""

    def __init__(self, storage: Storage, found: Sequence[TokenFile], facts: dict[str, Any]) -> None:
        self._found, self._indexes = found, [each.documents for each in found if each.documents]
        super().__init__(storage, [each.file for each in found], facts, [each.documents for each in self._indexes])

    def read(self, part: int, rows: Numbers) -> Reading:
        found, (starts, stops) = self._found[part], self._indexes[part].spans(rows)
        width = found.dtype.itemsize

        def parse(piece: Piece) -> list[Any]:
            ids = np.frombuffer(piece.data, found.dtype)
            return _documents(found, ids, piece.offset // width, piece.starts // width, piece.stops // width)

        return self._read_pieces(part, rows, found.byte(starts), found.byte(stops), parse)

    def column_names(self) -> list[str]:
        return ["tokens"]

    def column(self, name: str, parts: range) -> Any:
        spans = (index.spans(np.arange(index.documents)) for index in self._indexes[parts.start : parts.stop])
        return require("pyarrow", "parquet").chunked_array([stops - starts for starts, stops in spans], "int64")


class ScannedDocuments(FileCatalog):
    """A part has the documents that start in a range of a file. Keys and cursors are byte offsets, as for lines.

    Args:
        mark: The token that ends each document if `ends`, and else starts it.
    """

    sharing_remedy = "split the files into more"

    def __init__(
        self, storage: Storage, found: Sequence[TokenFile], facts: dict[str, Any], mark: int, ends: bool
    ) -> None:
        super().__init__(storage, [each.file for each in found], facts)
        self._mark, self._shift = mark, int(ends)
        self._parts = [
            (each, start, min(start + PART_TOKENS, each.tokens))
            for each in found
            for start in range(0, max(each.tokens, 1), PART_TOKENS)
        ]
        self.names = [each.file.name for each, _, _ in self._parts]
        self.sizes = [(stop - start) * each.dtype.itemsize for each, start, stop in self._parts]

    def _place(self, part: int, cursor: int) -> int:
        found, start, _ = self._parts[part]
        return max(start, (cursor - found.file.first_key - found.offset) // found.dtype.itemsize)

    def progress(self, part: int, cursor: int) -> float:
        _, start, stop = self._parts[part]
        return min((self._place(part, cursor) - start) / max(stop - start, 1), 1)

    def scan(self, part: int, cursor: int) -> Reading:
        found, _, stop = self._parts[part]
        if (start := self._place(part, cursor)) >= stop:
            return Reading(iter(()))
        place = max(start - self._shift, 0)
        file = found.file._replace(plain=True)
        content = Content(self.storage, file, self.storage.limits, found.byte(place), found.byte(stop))
        return Reading(self._runs(found, iter(content), place, start, stop), content.close)

    def _runs(self, found: TokenFile, chunks: Iterator[bytes], place: int, start: int, stop: int) -> Iterator[Run]:
        held: list[NDArray[Any]] = []  # From `first` on.
        first, rest = place, b""
        edges = np.zeros(int(start == 0), np.int64)  # The start of the open document, once there is one.
        for chunk in chunks:
            data = rest + chunk
            ids = np.frombuffer(data, found.dtype, len(data) // found.dtype.itemsize)
            rest, marks = data[ids.nbytes :], np.flatnonzero(ids == self._mark) + (place + self._shift)
            held.append(ids)
            place += len(ids)
            edges = np.union1d(edges, np.append(marks, place) if place == found.tokens else marks)
            edges = edges[: edges.searchsorted(stop) + 1]
            if len(edges) > 1:
                held = [np.concatenate(held)]
                values = _documents(found, held[0], first, edges[:-1] - first, edges[1:] - first)
                keys, damaged = (found.file.first_key + found.byte(edges)).tolist(), DataError in map(type, values)
                yield Run(values, keys[:-1], 8 * int(edges[-1] - edges[0]), keys[1:], damaged)
                held, first, edges = [held[0][edges[-1] - first :]], int(edges[-1]), edges[-1:]
            if (edges[0] if len(edges) else place) >= stop:
                return
            if len(edges):
                what = f"{found.file.name}, the document at byte {found.byte(int(edges[0])):,}, with no id {self._mark}"
                self.storage.limits.check("field_bytes", 8 * (place - int(edges[0])), what)
            else:
                held, first = [], place
