"""Fetch the fields that other shards hold for some samples."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from shardline.sources.catalog import Catalog, Reading
from shardline.sources.errors import DataError, ShardlineError
from shardline.sources.hashing import Numbers
from shardline.sources.joins.pages import Alignment
from shardline.sources.joins.shard_tables import PLACE, ROW_BITS

_PIECE_BYTES, _MOST_SAMPLES, _OPEN_PIECES = 2 << 20, 1024, 3

_Request = tuple[Numbers, Reading]  # a reading of one shard, and where its samples belong in a piece


class OtherShards:
    """Joined shards. `parts` gives the catalog's part for each table file that the alignment records."""

    def __init__(self, catalog: Catalog, alignment: Alignment, parts: Mapping[int, int]) -> None:
        self.catalog, self.alignment, self._parts = catalog, alignment, parts
        self.sample_bytes = (catalog.nbytes or 0) // max(int(catalog.bounds[-1]), 1)
        self.piece = min(max(_PIECE_BYTES // max(self.sample_bytes, 1), 1), _MOST_SAMPLES)

    def locate(self, samples: Numbers) -> Iterator[tuple[int, Numbers, Numbers]]:
        """For each part that holds some of `samples`: it, its rows, and their places in `samples`."""
        places = np.array(
            [-1 if each is None else each for each in self.alignment.values(PLACE, samples.tolist())[0]], np.int64
        )
        files = places >> ROW_BITS
        for file in np.unique(files[files >= 0]).tolist():
            own = np.flatnonzero(files == file)
            yield self._parts[file], places[own] - (file << ROW_BITS), own

    def expect(self, samples: Numbers) -> None:
        def ask() -> None:
            for part, rows, _ in self.locate(samples[: _OPEN_PIECES * self.piece]):
                self.catalog.expect(part, rows)

        if self.alignment.holds(PLACE, samples):
            with suppress(ShardlineError):  # raised again when they are read
                ask()
        else:
            self.alignment.hints.add(ask)


class FieldRequest:
    """The other shards' samples for `samples`, a piece at a time, with the next pieces on their way."""

    def __init__(self, shards: OtherShards, samples: Numbers) -> None:
        self._shards, self._waiting = shards, samples
        self._open: deque[tuple[int, list[_Request]]] = deque()
        self._ready: list[Any] = []
        if shards.alignment.holds(PLACE, samples[: _OPEN_PIECES * shards.piece]):
            with suppress(ShardlineError):  # raised again when the reading's turn comes
                self._open_more()

    def _open_more(self) -> None:
        while len(self._waiting) and len(self._open) < _OPEN_PIECES:
            piece = self._waiting[: self._shards.piece]
            requests = [(own, self._shards.catalog.read(part, rows)) for part, rows, own in self._shards.locate(piece)]
            self._open.append((len(piece), requests))
            self._waiting = self._waiting[len(piece) :]

    def take(self, most: int) -> list[Any]:
        """From one to `most` of the next samples. One is None if there is none, and a `DataError` if it is lost."""
        if not self._ready:
            self._open_more()
            count, requests = self._open[0]
            self._ready = [None] * count
            for places, reading in requests:
                for place, value in zip(places.tolist(), _values(reading, len(places)), strict=True):
                    self._ready[place] = value
            self._open.popleft()
        taken, self._ready = self._ready[:most], self._ready[most:]
        return taken

    def close(self) -> None:
        self._waiting = self._waiting[:0]
        for _, requests in list(self._open):
            for _, reading in requests:
                reading.close()


def _values(reading: Reading, count: int) -> list[Any]:
    values: list[Any] = []
    try:
        for run in reading:
            values += run.values
    except DataError as error:
        values += [error] * (count - len(values))
    finally:
        reading.close()
    return values
