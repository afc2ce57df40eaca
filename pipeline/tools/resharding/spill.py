"""The temporary copy: for each input shard, a file of msgpack records and a table of where each one starts."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardline.sources.descriptors import read_at
from shardline.sources.errors import ReadError
from shardline.sources.shards.background import concurrently
from shardline.sources.storage import Storage, join, redact
from shardline.sources.storage.urls import local_path
from shardline.tools.jobs.destination import tar_size
from shardline.tools.jobs.journal import dumps, loads

Sample = dict[str, Any]
Place = tuple[int, int]  # an input shard's number, and a row of its copy

_ROW = struct.Struct("<QQ")  # the bytes of records, and of tar, before a sample
_FLUSH_BYTES, _WINDOW_BYTES = 1 << 20, 8 << 20
_GAP = 4096  # reading over so much is cheaper than another request


@dataclass(frozen=True)
class Spill:
    """The copies in one folder."""

    storage: Storage
    folder: str

    def _url(self, part: int, kind: str) -> str:
        return join(self.folder, f"{part}.{kind}")

    def write(self, part: int, samples: Iterable[Sample]) -> tuple[int, int]:
        """Copy one shard's samples. Returns their number, and the bytes that they will take in a tar."""
        count = offset = size = 0
        records, rows = bytearray(), bytearray(_ROW.pack(0, 0))
        with (
            self.storage.create(self._url(part, "records"), overwrite=True) as record_file,
            self.storage.create(self._url(part, "table"), overwrite=True) as table_file,
        ):
            for sample in samples:
                records += (record := dumps(sample))
                count, offset = count + 1, offset + len(record)
                size += tar_size(len(data) for name, data in sample.items() if name != "__key__")
                rows += _ROW.pack(offset, size)
                if len(records) >= _FLUSH_BYTES:
                    record_file.write(records)
                    table_file.write(rows)
                    records, rows = bytearray(), bytearray()
            record_file.write(records)
            table_file.write(rows)
        return count, size

    def row_at(self, part: int, byte: int) -> int:
        """The row that starts nearest to this byte of tar."""
        sizes = np.frombuffer(self.storage.read(self._url(part, "table")), "<u8")[1::2].astype(np.int64)
        return int(np.abs(sizes - byte).argmin())

    def read(self, places: Sequence[Place]) -> Iterator[Sample]:
        """The samples at `places`, in that order, holding a few megabytes of them at a time."""
        rows = self._fetch("table", [(part, row * _ROW.size, (row + 2) * _ROW.size) for part, row in places])
        window: list[tuple[int, int, int]] = []
        held = 0
        for (part, _), pair in zip(places, rows):
            (start, _), (stop, _) = _ROW.iter_unpack(pair)
            window.append((part, start, stop))
            held += stop - start
            if held >= _WINDOW_BYTES:
                yield from map(loads, self._fetch("records", window))
                window, held = [], 0
        yield from map(loads, self._fetch("records", window))

    def _fetch(self, kind: str, ranges: list[tuple[int, int, int]]) -> list[memoryview]:
        """The bytes of each (part, start, stop), with neighbours read together."""
        spans: list[list[int]] = []
        within = [0] * len(ranges)
        for at in sorted(range(len(ranges)), key=ranges.__getitem__):
            part, start, stop = ranges[at]
            if not spans or spans[-1][0] != part or start > spans[-1][2] + _GAP:
                spans.append([part, start, stop])
            spans[-1][2], within[at] = max(spans[-1][2], stop), len(spans) - 1
        local = self.storage.is_local(self.folder)

        def read(span: list[int]) -> memoryview:
            url, start, stop = self._url(span[0], kind), span[1], span[2]
            data = _read_local(local_path(url), start, stop) if local else self.storage.read(url, start, stop)
            if len(data) != stop - start:
                raise ReadError(f"The temporary file {redact(url)} is cut short. Delete its folder and run again.")
            return memoryview(data)

        fetched = list(map(read, spans) if local else concurrently(read, spans))
        return [fetched[n][start - spans[n][1] : stop - spans[n][1]] for n, (_, start, stop) in zip(within, ranges)]


def _read_local(path: str, start: int, stop: int) -> bytes:
    """`Storage.read` without its set-up, which would cost more than a small sample does."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return read_at(descriptor, start, stop)
    finally:
        os.close(descriptor)
