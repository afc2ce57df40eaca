"""Pack loose files: plan every sample's place, and let each shard's task read its own files."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from shardline.sources.errors import DataError, UsageError
from shardline.sources.hashing import permutation
from shardline.sources.loose.fetching import Fetches
from shardline.sources.loose.finding import Fields, Rules, Samples
from shardline.sources.loose.naming import place, restored
from shardline.sources.storage import Storage, redact
from shardline.tools.jobs.destination import same_place, tar_size
from shardline.tools.jobs.journal import dumps, loads
from shardline.tools.jobs.progress import reached
from shardline.tools.packing.job import Job, Packed
from shardline.tools.recoding import Recoding

_AT_ONCE = 1024


def pack_files(job: Job, source: str, rules: Rules) -> Packed:
    storage, out = job.storage, same_place(job.storage, job.destination.folder)
    if rules.kind_of(storage, source) == "folder" and out == same_place(storage, source):
        raise UsageError(f"The shards cannot go into {redact(source)} itself. Choose another folder.")
    samples = Samples(storage, source, rules, out, exact=True)
    rows = list(range(len(samples))) if job.seed is None else permutation(len(samples), job.seed).tolist()
    sizes = np.array(
        [
            tar_size(len(v) if isinstance(v, bytes) else max(v.size, 0) for v in samples.fields(row).values())
            for row in rows
        ]
    )
    ends = np.cumsum(sizes)
    middles = ends - sizes // 2
    bounds = job.destination.bounds(job.sizing, len(rows), int(ends[-1]), lambda byte: int(middles.searchsorted(byte)))
    tasks = [dumps([(samples.keys[row], samples.fields(row)) for row in rows[a:b]]) for a, b in pairwise(bounds)]
    job.claim(
        {
            "files, order or sizes": [hashlib.blake2b(task).hexdigest() for task in tasks],
            "shrinking": job.recoding.describe(),
            "classes": samples.classes,
        }
    )
    produce = partial(_produce, storage, job.recoding)
    return job.write(produce, tasks, bounds, samples.layout, samples.classes, samples.tally)


def _produce(storage: Storage, recoding: Recoding, task: bytes) -> Iterator[dict[str, Any]]:
    """The samples of one shard."""
    planned, fetches = loads(task), Fetches(storage)
    for start in range(0, len(planned), _AT_ONCE):
        keys, records = zip(*planned[start : start + _AT_ONCE])
        some = [{field: restored(value) for field, value in record.items()} for record in records]
        requests = fetches.begin(some)
        try:
            for number, (key, fields, loaded) in enumerate(zip(keys, some, fetches.loaded(some, requests)), start):
                if isinstance(loaded, DataError):
                    raise loaded
                if not number % 32:
                    reached(number / len(planned))
                yield recoding.apply({"__key__": key, **loaded}, partial(_origin, key, fields))
        finally:
            fetches.end(requests)


def _origin(key: str, fields: Fields, field: str) -> str:
    return key if isinstance(value := fields[field], bytes) else place(value)
