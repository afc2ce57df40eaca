"""The same batches with one request in ten reset, cut short, stalled or answered 503."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from itertools import count

from benchmarks.harness import servers
from benchmarks.harness.bench import Bench
from benchmarks.harness.results import Table

KINDS = ("reset", "early_close", "stall", "unavailable")


def digests(pattern: str, epoch: int) -> list[bytes]:
    """A digest of each batch. Blocks of one sample make many requests from little data."""
    import shardline as sl

    transport = sl.Transport(timeout=0.25, connections=64)
    pipeline = sl.shards(pattern, seed=0, block_bytes=1, transport=transport).shuffle(1000)
    pipeline = pipeline.to_tuple("jpg", "cls").batched(64)
    pipeline.set_epoch(epoch)
    return [hashlib.sha256(b"".join([*jpegs, *labels])).digest() for jpegs, labels in pipeline]


def run(bench: Bench) -> Iterator[Table]:
    photos, wanted = bench.data.photos(), 20 if bench.quick else 1000
    bench.index(photos.pattern)
    batches = differing = 0
    odds = dict.fromkeys(KINDS, 0.1 / len(KINDS))
    with servers.Faulty(bench, photos.folder, retry_after=0, **odds) as server, bench.process() as process:
        for epoch in count():
            clean = process.call(digests, photos.pattern, epoch)
            faulty = process.call(digests, photos.pattern_at(server.url), epoch)
            batches += len(clean)
            differing += sum(a != b for a, b in zip(clean, faulty)) + abs(len(clean) - len(faulty))
            counts = server.counts()
            if (faults := sum(counts.get(kind, 0) for kind in KINDS)) >= wanted:
                break
    table = Table("faults", "Batches through a server that fails one request in ten, against those from disk", "count")
    for name in ("requests", *KINDS):
        table.add(name, [counts.get(name, 0)])
    table.add("batches", [batches])
    table.add("batches that differ", [differing]).failed = differing > 0
    table.require(f"batches that differ after {faults:,} faults", differing, at_most=0)
    yield table
