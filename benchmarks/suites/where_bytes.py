"""Bytes downloaded in an epoch when `where` keeps a tenth of the samples."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from benchmarks.data import tables
from benchmarks.harness import servers
from benchmarks.harness.bench import Bench
from benchmarks.harness.checks import WrongOutput
from benchmarks.harness.results import Table

KEPT = 0.1


def read(pattern: str, table: str, count: int) -> tuple[int, int]:
    """Read an epoch. Returns the number of samples, and the bytes in their fields."""
    import shardline as sl

    joined = sl.shards(pattern, seed=0).join(table, on="key", columns=["score"])
    samples = list(joined.where(lambda columns: columns["score"] < KEPT).shuffle(100))
    expected = [number for number in range(count) if tables.photo_row(number)["score"] < KEPT]
    if sorted(int(sample["cls"]) for sample in samples) != expected:
        raise WrongOutput("the samples with a low score did not each come once")
    return len(samples), sum(len(sample["jpg"]) + len(sample["cls"]) for sample in samples)


def prepare(bench: Bench) -> str:
    return tables.of_photos(bench.cached, bench.data.photos())


def run(bench: Bench) -> Iterator[Table]:
    photos, beside = bench.data.photos(), Path(prepare(bench))
    bench.index(photos.pattern)
    with servers.Faulty(bench, photos.folder.parent) as server:
        pattern = photos.pattern_at(f"{server.url}/{photos.folder.name}")
        count, kept = bench.call(read, pattern, f"{server.url}/{beside.parent.name}/{beside.name}", photos.count)
        sent = server.counts()
    table = Table("where-bytes", "Bytes downloaded when where() keeps a tenth, at random", "x the kept fields")
    table.method = f"{count:,} of {photos.count:,} samples of {kept / count / 1e3:.0f} kB; a run of one epoch, "
    table.method += "counted by the server, the index and the tables included"
    line = table.add("shardline-indexed", [sent["bytes"] / kept], {"requests": sent["requests"]})
    table.require("bytes downloaded / bytes kept", line.median, at_most=1.3)
    yield table
