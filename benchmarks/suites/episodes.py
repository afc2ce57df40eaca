"""Distinct episodes in a batch of windows, from Parquet files that hold their frames in order."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean

from benchmarks.harness.bench import Bench
from benchmarks.harness.checks import WrongOutput
from benchmarks.harness.results import Table

BATCH, FILES, JOINTS = 64, 5, 6
PERFECT = "a perfect shuffle"


def lengths(episodes: int) -> list[int]:
    """Each episode's frames."""
    rng = random.Random(0)
    return [rng.randint(100, 400) for _ in range(episodes)]


def perfect(frames: Sequence[int]) -> float:
    """The expected distinct episodes in a batch drawn without replacement."""
    total = sum(frames)
    return sum(1 - math.comb(total - length, BATCH) / math.comb(total, BATCH) for length in frames)


def write(folder: Path, episodes: int) -> None:
    """Many episodes to a file and a row group for each, as LeRobot writes them. An action holds its row's number."""
    import numpy as np
    import pyarrow as pa
    from pyarrow import parquet

    tables, first = [], 0
    for episode, length in enumerate(lengths(episodes)):
        rows = np.arange(first, first := first + length)
        joints = pa.FixedSizeListArray.from_arrays(rows.astype(np.float32).repeat(JOINTS), JOINTS)
        tables.append(pa.table({"episode": np.full(length, episode), "state": joints, "action": joints}))
    each = episodes // FILES
    for number in range(FILES):
        with parquet.ParquetWriter(folder / f"file-{number:03}.parquet", tables[0].schema) as writer:
            for table in tables[number * each : (number + 1) * each]:
                writer.write_table(table)


def distinct(folder: Path, episodes: int) -> list[int]:
    """The distinct episodes in each full batch of an epoch."""
    import shardline as sl

    frames = sl.parquet(str(folder / "*.parquet"), seed=0).shuffle_shards()
    windows = frames.windows({"state": [-1, 0], "action": 16}, episode="episode")
    counts, rows = [], []
    for batch in windows.batched(BATCH):
        rows += batch["action"][:, 0, 0].tolist()
        if len(batch["episode"]) == BATCH:
            counts.append(len(set(batch["episode"].tolist())))
    if sorted(rows) != list(range(sum(lengths(episodes)))):
        raise WrongOutput("the frames did not each get one window")
    return counts


def prepare(bench: Bench) -> tuple[Path, int]:
    episodes = 10 if bench.quick else 500
    return bench.cached(f"episodes-{episodes}", lambda folder: bench.call(write, folder, episodes)), episodes


def run(bench: Bench) -> Iterator[Table]:
    folder, episodes = prepare(bench)
    table = Table("episodes", f"Distinct episodes in a batch of {BATCH} windows", "episodes", PERFECT)
    table.method = f"{episodes} episodes of 100 to 400 frames in {FILES} files; a row group for each; "
    table.method += "the mean over a whole epoch"
    table.add(PERFECT, [perfect(lengths(episodes))])
    counts = bench.call(distinct, folder, episodes)
    line = table.add("shardline", [fmean(counts)], {"worst batch": min(counts)})
    table.require("shardline / perfect", table.ratio(line.name, PERFECT), at_least=0.8)
    yield table
