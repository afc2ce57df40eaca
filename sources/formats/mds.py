"""MosaicML's MDS: a folder of shards, and an index.json that gives their columns, sizes and counts."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from shardline.sources.catalog import Catalog, Known, Reading, Run
from shardline.sources.errors import DataError, NotFoundError, UsageError
from shardline.sources.formats.base import FileCatalog, Format
from shardline.sources.formats.files import KEYS_PER_FILE, File
from shardline.sources.formats.mds_columns import Columns
from shardline.sources.formats.mds_compressed import unpack
from shardline.sources.formats.mds_index import SUFFIXES, Shard, Stored, list_shards
from shardline.sources.formats.mds_offsets import Offsets, Rows, parse_offsets
from shardline.sources.formats.spans import Piece
from shardline.sources.hashing import Numbers, digest
from shardline.sources.shards.background import concurrently
from shardline.sources.storage import ByteStream, Storage, Urls, redact
from shardline.sources.storage.urls import sibling

# Few enough for a run's objects to be still in the processor's cache when they are used.
_RUN_ROWS, _RUN_BYTES = 1024, 2 << 20


@dataclass(frozen=True, kw_only=True)
class Mds(Format):
    """The samples of a dataset in MosaicML's MDS format, as dicts of its columns.

    The index gives the counts, so the pipeline has a length. Plain shards are read by range and shuffled in blocks.
    Compressed ones are read, checked against the index's hashes and shuffled whole.

    Values are as MosaicML Streaming gives them, except that an image stays the bytes of a file, for
    `.decode(image=sl.image.tensor())` or another decoder. The raw pixels of a "pil" column get a header for that.

    Args:
        urls: The dataset's folder or its index.json; or several, as a list, braces or a glob. A shard's own URL
            gives that shard alone.
        columns: The columns to give, in this order. The others are fetched, but not parsed.
        allow_pickle: Read "pkl" columns, which can run any code. One that `columns` leaves out does not need it.
        options: As for `sl.lines`.

    >>> import json, pathlib, struct
    >>> _ = pathlib.Path("shard.00000.mds").write_bytes(struct.pack("<4I2q", 2, 16, 24, 32, 7, 9))
    >>> shard = dict(format="mds", version=2, samples=2, raw_data={"basename": "shard.00000.mds", "bytes": 32})
    >>> shard |= dict(column_names=["label"], column_encodings=["int"], column_sizes=[8])
    >>> _ = pathlib.Path("index.json").write_text(json.dumps({"version": 2, "shards": [shard]}))
    >>> list(sl.mds("."))
    [{'label': 7}, {'label': 9}]
    """

    columns: Sequence[str] | None = None
    allow_pickle: bool = False

    suffixes = SUFFIXES

    def __post_init__(self) -> None:
        if not isinstance(self.allow_pickle, bool):
            raise UsageError(f"allow_pickle must be True or False, not {self.allow_pickle!r}.")
        if (given := self.columns) is not None:
            names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
            if not names or isinstance(given, set | frozenset) or not all(isinstance(name, str) for name in names):
                raise UsageError(f"columns must be a list of one name or more, or None for all, not {given!r}.")
            object.__setattr__(self, "columns", tuple(dict.fromkeys(names)))

    def open(self, storage: Storage, urls: Urls, known: Known | None) -> Catalog:
        return _Shards(storage, urls, self)


def _some_content(storage: Storage, found: tuple[str, Shard]) -> int | None:
    """A checksum of a shard's last bytes."""
    stored = found[1].raw_data
    with suppress(NotFoundError):  # Reading it raises, where on_error applies.
        return zlib.crc32(storage.read(sibling(found[0], stored.basename), max(stored.bytes - 4096, 0), stored.bytes))
    return None


class _Shards(FileCatalog):
    """`files` are the plain forms, whether or not they exist. The order rests on the index alone."""

    def __init__(self, storage: Storage, urls: Urls, options: Mds) -> None:
        found, self._shards = list_shards(storage, urls)
        self._offsets, self._columns = Offsets(storage), list[Columns]()
        layouts: dict[Any, Columns] = {}
        files, content = [], []
        for part, (index, shard) in enumerate(self._shards):
            layout = tuple(zip(shard.column_names, shard.column_encodings, shard.column_sizes))
            if layout not in layouts:
                layouts[layout] = Columns(redact(index), layout, options.columns, options.allow_pickle, storage.limits)
            self._columns.append(layouts[layout])
            url = sibling(index, shard.raw_data.basename)
            files.append(File(url, redact(url), part * KEYS_PER_FILE, shard.raw_data.bytes, plain=True))
            content.append(
                [
                    shard.column_names,
                    shard.column_encodings,
                    shard.raw_data.hashes,
                    shard.zip_data and shard.zip_data.bytes,
                ]
            )
        facts = {"format": "mds", "columns": options.columns and list(options.columns), "index": digest(content)}
        # Without hashes, the indexes of other data may be alike: that of token arrays has only sizes.
        firsts = {
            index: shard
            for index, shard in reversed(self._shards)
            if shard.samples and not (shard.raw_data.hashes or shard.zip_data)
        }
        facts["samples"] = digest(list(concurrently(partial(_some_content, storage), [*firsts.items()][::-1])))
        super().__init__(storage, files, facts, [shard.samples for _, shard in self._shards])
        self.urls = found
        self.names = [redact(sibling(index, shard.forms[-1].basename)) for index, shard in self._shards]
        if any(shard.zip_data for _, shard in self._shards):
            self.block = None

    def expect(self, part: int, rows: Numbers) -> None:
        if not (shard := self._shards[part][1]).zip_data:
            self._offsets.request(self.files[part], shard.samples, rows)

    def read(self, part: int, rows: Numbers) -> Reading:
        if (np.diff(rows) < 0).any():
            raise UsageError(f"The rows of {self.names[part]} must be asked for in ascending order.")
        (index, shard), file = self._shards[part], self.files[part]
        # MosaicML Streaming leaves either form, or both, in its local folder.
        if shard.zip_data and not (self.storage.is_local(file.url) and self.storage.exists(file.url)):
            stream = self.storage.open(sibling(index, shard.zip_data.basename), 0, shard.zip_data.bytes + 1)
            return Reading(self._unpacked(part, rows, stream, shard.zip_data), stream.close)
        pieces = Rows(self._offsets, file, shard.samples, rows)
        return Reading(self._runs(part, rows, pieces, file.name), pieces.close)

    def _unpacked(self, part: int, rows: Numbers, stream: ByteStream, stored: Stored) -> Iterator[Run]:
        shard, file, name = self._shards[part][1], self.files[part], self.names[part]
        try:
            data = unpack(stream, name, shard, stored, self.storage.limits)
        except NotFoundError:
            if not self.storage.exists(file.url):
                raise
            pieces = Rows(self._offsets, file, shard.samples, rows)
            try:
                yield from self._runs(part, rows, pieces, file.name)
            finally:
                pieces.close()
            return
        name += " (decompressed)"
        edges = parse_offsets(file._replace(name=name), shard.samples, 0, shard.samples, data).astype(np.int64)
        yield from self._runs(part, rows, [Piece(data, 0, edges[rows], edges[rows + 1], 0)], name)

    def _runs(self, part: int, rows: Numbers, pieces: Iterable[Piece], name: str) -> Iterator[Run]:
        for piece in pieces:
            sizes = piece.stops - piece.starts
            marks = np.arange(len(sizes)) // _RUN_ROWS + (sizes.cumsum() - sizes) // _RUN_BYTES
            for first, beyond in pairwise([*np.flatnonzero(np.diff(marks, prepend=-1)).tolist(), len(sizes)]):
                some = piece._replace(starts=piece.starts[first:beyond], stops=piece.stops[first:beyond])
                values = self._columns[part].samples(name, some)
                keys = self.keys(part, rows[piece.first + first : piece.first + beyond])
                damaged = any(issubclass(kind, DataError) for kind in set(map(type, values)))
                yield Run(values, keys, int(sizes[first:beyond].sum()), (), damaged)

    def close(self) -> None:
        self._offsets.close()
