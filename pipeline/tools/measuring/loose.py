"""A folder of loose files, cut into runs of samples that are measured as shards are."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from shardline.sources.errors import DataError, NotFoundError
from shardline.sources.hashing import Numbers
from shardline.sources.loose.fetching import Fetches
from shardline.sources.loose.finding import Fields, Rules, Samples
from shardline.sources.shards.folders import SUFFIXES
from shardline.sources.storage import Storage, Urls
from shardline.sources.tar import TarOptions
from shardline.stages.samples import find_field
from shardline.tools.shard import Shard

_MOST_SAMPLES, _MOST_BYTES = 1024, 64 << 20  # in one run


@dataclass(frozen=True)
class LooseRun(Shard):
    """Successive samples of the folder at `url`, by key. Each file is known with its size and version."""

    samples: dict[str, Fields]

    def read(self, rows: Numbers | None = None) -> Iterator[dict[str, Any] | DataError]:
        keys = list(self.samples)
        keys = keys if rows is None else [keys[row] for row in rows.tolist()]
        planned, fetches = list(map(self._wanted, keys)), Fetches(self.storage)
        requests = fetches.begin(planned)
        try:
            for key, fields in zip(keys, fetches.loaded(planned, requests)):
                yield fields if isinstance(fields, DataError) else {"__key__": key, "__url__": self.name, **fields}
        finally:
            fetches.end(requests)

    def _wanted(self, key: str) -> Fields:
        fields = self.samples[key]
        if self.options.fields is None:
            return fields
        names = {find_field({"__key__": key, **fields}, name) for name in self.options.fields}
        return {name: value for name, value in fields.items() if name in names}


def find_runs(storage: Storage, urls: Urls) -> list[Shard]:
    """The samples that `sl.files` would read. There are none unless `urls` is one folder, with no shard below it."""
    sources = [urls] if isinstance(urls, str | os.PathLike) else list(urls)
    if len(sources) != 1 or Rules().kind_of(storage, folder := os.fspath(sources[0])) != "folder":
        return []
    try:
        if not any(storage.entries(folder)) or any(url.lower().endswith(SUFFIXES) for url in storage.walk(folder)):
            return []
    except NotFoundError:
        return []
    samples, runs, nbytes = Samples(storage, folder, Rules(), exact=True), list[dict[str, Fields]](), 0
    for row in range(len(samples)):
        if not runs or len(runs[-1]) >= _MOST_SAMPLES or nbytes >= _MOST_BYTES:
            runs.append({})
            nbytes = 0
        fields = runs[-1][samples.keys[row]] = samples.fields(row)
        nbytes += sum(file.size for file in fields.values() if not isinstance(file, bytes))
    return [LooseRun(storage, folder, TarOptions(), None, len(run), run) for run in runs]
