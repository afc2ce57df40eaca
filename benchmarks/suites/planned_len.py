"""len() of 10 million samples that are bucketed or packed by a column of lengths."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from time import perf_counter

from benchmarks.data import tables
from benchmarks.harness.bench import Bench
from benchmarks.harness.checks import WrongOutput
from benchmarks.harness.results import Table

BUCKETED, PACKED = "bucket(16384)", "pack(4096, whole=True)"


def count(folder: Path, shards: int, way: str) -> tuple[float, dict[str, float]]:
    """Seconds from `sl.shards` through `len()`, the steps, and how much of the steps' room holds tokens."""
    import pyarrow.parquet  # noqa: F401
    import torch  # noqa: F401

    import shardline as sl

    sl.shards(str(folder)).shuffle(1).batched(1)  # the exports are lazy, and building does no I/O
    start, room = perf_counter(), 16_384 if way == BUCKETED else tables.LONGEST
    joined = tables.joined_documents(folder, shards)
    tokens = joined.shuffle(10_000).tokenize(lambda text: list(text.encode()))
    pipeline = (
        tokens.bucket(room, length="tokens") if way == BUCKETED else tokens.pack(room, whole=True, length="tokens")
    )
    steps = len(pipeline)
    seconds = perf_counter() - start
    filled = int(joined.column("tokens").sum()) / (steps * room)
    if filled > 1 or not 0 < next(iter(pipeline))["attention_mask"].sum() <= room:
        raise WrongOutput(f"{steps:,} steps of {room:,} tokens do not hold the samples")
    return seconds, {"steps": steps, "% filled": 100 * filled}


def prepare(bench: Bench) -> tuple[Path, int]:
    shards = 20 if bench.quick else 1000
    return tables.documents(bench.cached, shards), shards


def run(bench: Bench) -> Iterator[Table]:
    folder, shards = prepare(bench)
    table = Table("planned-len", f"len() of {shards * tables.PER_SHARD:,} samples in planned batches", "s")
    table.method = f"log-normal lengths up to {tables.LONGEST:,}; {shards:,} local shards, shuffled, on one rank; "
    table.method += "a fresh process and a stored alignment; from sl.shards through len()"
    for way in (BUCKETED, PACKED):
        seconds, columns = zip(*(bench.call(count, folder, shards, way) for _ in range(bench.rounds)))
        table.require(way, table.add(way, seconds, columns[0]).median, at_most=5)
    yield table
