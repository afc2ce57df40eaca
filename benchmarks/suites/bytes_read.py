"""Bytes that all ranks together download in an epoch of indexed shards."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.harness import servers
from benchmarks.harness.bench import Bench
from benchmarks.harness.checks import WrongOutput
from benchmarks.harness.results import Table

RANKS = 5


def read(pattern: str, count: int, epochs: int) -> None:
    """Be each rank in turn, for so many epochs."""
    import shardline as sl

    seen: list[list[int]] = [[] for _ in range(epochs)]
    for rank in range(RANKS):
        pipeline = sl.shards(pattern, seed=0, rank=rank, world_size=RANKS).shuffle(100)
        for epoch, labels in enumerate(seen):
            pipeline.set_epoch(epoch)
            labels += [int(sample["cls"]) for sample in pipeline]
    if any(sorted(labels) != list(range(count)) for labels in seen):
        raise WrongOutput("the ranks did not get each sample once")


def run(bench: Bench) -> Iterator[Table]:
    photos = bench.data.photos()
    bench.index(photos.pattern)
    sent = {}
    for epochs in (1, 2, 4):
        with servers.Faulty(bench, photos.folder) as server:
            bench.call(read, photos.pattern_at(server.url), photos.count, epochs)
            sent[epochs] = server.counts()["bytes"] / photos.nbytes
    table = Table("bytes-read", f"Bytes downloaded by {RANKS} ranks together, indexed", "x the dataset")
    table.method = f"{photos.nbytes / 1e6:,.0f} MB in {photos.shards} shards, counted by the server, the index included"
    note = "includes any reading ahead into an epoch that never came"
    lines = (
        table.add("a run of one epoch", [sent[1]], note=note),
        table.add("each further epoch", [(sent[4] - sent[2]) / 2]),
    )
    for line in lines:
        table.require(line.name, line.median, at_most=1.05)
    yield table
