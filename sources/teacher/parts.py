"""The parts that ranks commit while they record, and their merger into an epoch's one file."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline.sources.errors import UsageError
from shardline.sources.storage import Storage, redact
from shardline.sources.teacher.keys import KeyIndex, hash_keys
from shardline.sources.teacher.layout import HEADER, Bytes, Facts, Header

_READERS = 8


def not_unique(key: Any) -> UsageError:
    """The error for a key that came with two seeds, or with two different samples."""
    return UsageError(
        f"The key {str(key)!r} is not unique: two samples came under it. Give every sample its own key, across "
        "shards too, and record one plain pass, without repeat, resampling or flat_map. If the pipeline's seed or "
        "data changed since an unfinished recording, change it back or delete the epoch's .parts folder."
    )


def write_part(
    storage: Storage, url: str, facts: Facts, keys: list[str], records: NDArray[np.void], checks: NDArray[np.uint32]
) -> None:
    """Commit some records, all or none."""
    text = np.frombuffer(json.dumps(keys).encode(), np.uint8)
    arrays: dict[str, list[NDArray[Any]]] = {
        "hashes": [hash_keys(keys)],
        "seeds": [records["seed"]],
        "keys": [text],
        "checks": [checks],
        "records": [records.view(np.uint8)],
    }
    with storage.create(url) as file:
        Header(facts, len(keys), len(text)).write(file, arrays)


class Parts:
    """All but the records of at least one part. Rows are numbered through them all."""

    def __init__(self, storage: Storage, urls: Sequence[str]) -> None:
        self._storage, self._urls = storage, urls
        with ThreadPoolExecutor(_READERS) as pool:
            self._headers, hashes, seeds, checks = zip(*pool.map(self._read, urls))
        self.facts: Facts = self._headers[0].facts
        for url, header in zip(urls, self._headers):
            if header.facts != self.facts:
                raise UsageError(
                    f"{redact(url)} was recorded with {header.facts}, but {redact(urls[0])} with {self.facts}. "
                    "Delete their folder, and record with the same settings on all ranks."
                )
        self._bounds = np.cumsum([0, *map(len, seeds)])
        self.seeds, self.checks = np.concatenate(seeds), np.concatenate(checks)
        self.index = KeyIndex.of(np.concatenate(hashes))

    def _read(self, url: str) -> tuple[Any, ...]:
        header = Header.read(self._storage.read(url, 0, HEADER), self._storage.stat(url).size or 0, url)
        data = self._storage.read(url, 0, header.records_at)
        return header, *(header.array(data, name).copy() for name in ("hashes", "seeds", "checks"))

    def _key(self, row: int) -> Any:
        part = int(np.searchsorted(self._bounds, row, "right")) - 1
        data = self._storage.read(self._urls[part], 0, self._headers[part].records_at)
        return json.loads(self._headers[part].array(data, "keys").tobytes())[row - self._bounds[part]]

    def merge(self, url: str) -> None:
        """Write the epoch's file. A sample that came twice, as padding does, is kept once."""
        first, second, rows = self.index
        repeats = self.index.repeats()
        later, earlier = rows[repeats], rows[repeats - 1]
        differ = (self.seeds[later] != self.seeds[earlier]) | (self.checks[later] != self.checks[earlier]).any(1)
        if differ.any():
            raise not_unique(self._key(int(later[differ][0])))
        kept = np.ones(len(rows), bool)
        kept[later] = False
        unique = kept[rows]
        arrays: dict[str, Any] = {
            "first": [first[unique]],
            "second": [second[unique]],
            "rows": [(np.cumsum(kept) - 1)[rows[unique]]],
            "checks": [self.checks[kept]],
            "records": self._records(kept),
        }
        with self._storage.create(url) as file:
            Header(self.facts, len(rows) - len(repeats)).write(file, arrays)

    def _records(self, kept: NDArray[np.bool_]) -> Iterator[Bytes]:
        for url, header, start in zip(self._urls, self._headers, self._bounds):
            records = np.frombuffer(self._storage.read(url, header.records_at), np.uint8).reshape(header.count, -1)
            yield records[kept[start : start + header.count]]
