"""The memory that a subset by 10 million keys keeps."""

from __future__ import annotations

import gc
import pickle
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter

from benchmarks.data import synthetic
from benchmarks.harness import memory
from benchmarks.harness.bench import Bench
from benchmarks.harness.checks import WrongOutput
from benchmarks.harness.results import Table

PER_SHARD = 10_000
ONE, NUMBERED, UIDS = "one key", "numbers as text, shuffled", "random uids of 32 hex digits"


def keep(folder: Path, shards: int, count: int, kind: str) -> tuple[float, dict[str, float]]:
    """The resident MB that remain after `subset` and `len()`, once the caller's own list is gone."""
    import numpy as np
    import torch  # noqa: F401

    import shardline as sl

    source, rng = sl.shards(synthetic.pattern(folder, shards)), np.random.default_rng(0)
    len(sl.dataset(range(2)).subset(keep=[0]))  # for the modules that are imported late
    before = memory.own("VmRSS")
    if kind == NUMBERED:
        keys = list(map(str, rng.permutation(shards * PER_SHARD)[:count].tolist()))
    else:  # The index has no uids, so these are dropped, along with one key that it has.
        keys = ["0", *rng.bytes(16 * (count - 1)).hex(" ", 16).split()]
    start = perf_counter()
    pipeline = source.subset(keep=keys) if kind == NUMBERED else source.subset(drop=keys)
    built = perf_counter() - start
    del keys
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    start = perf_counter()
    if len(pipeline) != (count if kind == NUMBERED else shards * PER_SHARD - 1):
        raise WrongOutput(f"the subset has {len(pipeline):,} samples")
    columns = {"subset() s": built, "len() s": perf_counter() - start, "len() peak MB": memory.own("VmHWM") - before}
    gc.collect()
    kept = memory.own("VmRSS") - before
    return kept, {"MB in all": kept, "pickled, bytes a key": len(pickle.dumps(pipeline)) / count} | columns


def prepare(bench: Bench) -> tuple[Path, int]:
    shards = 12 if bench.quick else 1200
    return bench.cached(f"index-{shards}x{PER_SHARD}", lambda to: synthetic.write_index(to, shards, PER_SHARD)), shards


def run(bench: Bench) -> Iterator[Table]:
    folder, shards = prepare(bench)
    count = shards * PER_SHARD * 5 // 6
    table = Table("subset-keys", f"Memory kept by a subset of {count:,} keys", "bytes a key")
    table.method = f"a synthetic index of {shards * PER_SHARD:,} samples; the growth of a fresh process's resident "
    table.method += "memory, after len() and without the caller's list, "
    cache, _ = bench.call(keep, folder, shards, 1, ONE)
    table.method += f"less the {cache:.0f} MB that a subset by one key leaves (the index's cache); measured once"
    for kind in (NUMBERED, UIDS):
        kept, columns = bench.call(keep, folder, shards, count, kind)
        table.require(kind, table.add(kind, [(kept - cache) * 1e6 / count], columns).median, at_most=20)
    yield table
