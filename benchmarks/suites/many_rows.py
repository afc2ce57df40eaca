"""The start of one of 256 ranks, with 100 million rows joined and filtered."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from time import perf_counter

from benchmarks.data import tables
from benchmarks.harness import memory
from benchmarks.harness.bench import Bench
from benchmarks.harness.checks import WrongOutput
from benchmarks.harness.results import Table

RANK, RANKS, BATCH, WINDOW, LOWEST = 7, 256, 256, 10_000, 0.3


def start(folder: Path, shards: int) -> tuple[float, float, float]:
    """Until the first batch: seconds, and the peak of resident MB, above the imports and in all."""
    import pyarrow.parquet  # noqa: F401
    import torch  # noqa: F401

    import shardline as sl

    sl.shards(str(folder)).shuffle(1).batched(1)  # the exports are lazy, and building does no I/O
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, began = memory.own("VmRSS"), perf_counter()
    joined = tables.joined_documents(folder, shards, rank=RANK, world_size=RANKS)
    pipeline = joined.where(lambda columns: columns["score"] > LOWEST).shuffle(WINDOW).batched(BATCH)
    batch = next(iter(pipeline))
    seconds, peak = perf_counter() - began, memory.own("VmHWM")
    if batch["tokens"].tolist() != list(map(len, batch["txt"])) or batch["score"].min() <= LOWEST:
        raise WrongOutput("the first batch has the columns of other samples, or samples with a low score")
    steps = shards * tables.PER_SHARD * (1 - LOWEST) / RANKS / BATCH
    if abs(len(pipeline) - steps) > 1 + steps / 100:
        raise WrongOutput(f"the plan has {len(pipeline)} steps, not about {steps:.0f}")
    return seconds, peak - before, peak


def prepare(bench: Bench) -> tuple[Path, int]:
    shards = 20 if bench.quick else 10_000
    return tables.documents(bench.cached, shards), shards


def run(bench: Bench) -> Iterator[Table]:
    folder, shards = prepare(bench)
    seconds, above, total = zip(*(bench.call(start, folder, shards) for _ in range(bench.rounds)))
    title = f"To the first batch of rank {RANK} of {RANKS}, with {shards * tables.PER_SHARD:,} rows"
    table = Table("many-rows", title, "s")
    table.method = f"{shards:,} local shards and tables, hard links to a few; a fresh process; join(stored=), "
    table.method += f"where() that keeps {1 - LOWEST:.0%}, shuffle({WINDOW:,}), batched({BATCH})"
    line = table.add("shardline-indexed", seconds, {"MB above the imports": max(above), "MB in all": max(total)})
    table.require("seconds", line.median, at_most=5)
    table.require("MB above the imports", max(above), at_most=300)
    yield table
