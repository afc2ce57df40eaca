"""Planning an epoch of 100,000 shards and a billion samples, for one of 1,024 ranks."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter

from benchmarks.data import synthetic
from benchmarks.harness import memory
from benchmarks.harness.bench import Bench
from benchmarks.harness.checks import WrongOutput
from benchmarks.harness.results import Table

PER_SHARD, RANKS, BATCH = 10_000, 1024, 256


def plan(folder: Path, shards: int) -> tuple[float, float]:
    """Seconds and peak MB above the imports, until the plan asks for the first of the absent files."""
    import torch  # noqa: F401

    import shardline as sl

    sl.shards(str(folder)).shuffle(1).batched(1)  # the exports are lazy, and building does no I/O
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = memory.own("VmRSS"), perf_counter()
    source = sl.shards(synthetic.pattern(folder, shards), seed=0, rank=RANKS // 2, world_size=RANKS)
    pipeline = source.shuffle(10_000).batched(BATCH)
    if abs(len(pipeline) - shards * PER_SHARD / RANKS / BATCH) > 1:
        raise WrongOutput(f"the plan has {len(pipeline)} steps")
    try:
        next(iter(pipeline))
    except sl.ShardlineError as error:
        if "shard-" not in str(error):
            raise
        return perf_counter() - start, memory.own("VmHWM") - before
    raise WrongOutput("a batch came from shards that do not exist")


def run(bench: Bench) -> Iterator[Table]:
    shards = 1000 if bench.quick else 100_000
    with tempfile.TemporaryDirectory() as folder:
        bench.call(synthetic.write_manifest, Path(folder), shards, PER_SHARD)
        seconds, megabytes = zip(*(bench.call(plan, Path(folder), shards) for _ in range(bench.rounds)))
    title = f"Planning {shards:,} shards and {shards * PER_SHARD:,} samples of 110 kB for one of {RANKS:,} ranks"
    table = Table("planning", title, "s")
    table.method = "a synthetic manifest; from sl.shards, through len(), to the first read of a shard's index"
    line = table.add("shardline-indexed", seconds, {"MB above the imports": max(megabytes)})
    table.require("seconds", line.median, at_most=2)
    table.require("MB above the imports", max(megabytes), at_most=200)
    yield table
