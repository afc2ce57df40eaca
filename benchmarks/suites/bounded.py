"""Peak memory at ten times the data, and what abandoned iterators leave behind."""

from __future__ import annotations

import gc
import time
from collections.abc import Iterator
from itertools import islice

import psutil

from benchmarks.data.dataset import Dataset
from benchmarks.harness import memory, servers
from benchmarks.harness.bench import Bench
from benchmarks.harness.checks import WrongOutput
from benchmarks.harness.results import Table


def peak(pattern: str, count: int, epochs: int) -> tuple[float, float]:
    """The process's peak MB, and its MB before the first read."""
    import torch  # noqa: F401

    import shardline as sl

    pipeline = sl.shards(pattern, seed=0, index=False).shuffle(500).to_tuple("jpg", "cls").batched(64)
    before = memory.own("VmRSS")
    if sum(len(labels) for _ in range(epochs) for _, labels in pipeline) != count * epochs:
        raise WrongOutput("samples are missing")
    return memory.own("VmHWM"), before


def abandon(pattern: str, times: int) -> dict[str, float]:
    """Leave so many loops after a batch, and return what the process then holds."""
    import shardline as sl

    for seed in range(times):
        samples = sl.shards(pattern, seed=seed, index=False).shuffle(16)
        pipeline = samples.decode(jpg=sl.image.random_resized_crop(224)).to_tuple("jpg", "cls").batched(4)
        if len(list(islice(pipeline.parallel(2), 1))) != 1:
            raise WrongOutput("no batch came")
    gc.collect()
    time.sleep(1)  # threads that were told to stop may still be on their way out
    this = psutil.Process()
    return {"threads": this.num_threads(), "descriptors": this.num_fds(), "MB": memory.own("VmRSS")}


def _datasets(bench: Bench) -> dict[str, Dataset]:
    base = bench.data.photos(2 if bench.quick else 12)
    large = bench.data.photos(1, 10 * base.count // base.shards)
    return {
        "base": base,
        "10x the shard size": bench.data.repeated(large, base.shards),
        "10x the shard count": bench.data.repeated(base, 10),
    }


def prepare(bench: Bench) -> None:
    _datasets(bench)


def run(bench: Bench) -> Iterator[Table]:
    datasets = _datasets(bench)
    table = Table("memory-scaling", "Peak memory over HTTP: shuffle(500), batch, one process", "MB", "base")
    table.method = (
        f"the base is {datasets['base'].nbytes / 1e6:,.0f} MB, read ten times so that each case reads as much"
    )
    for name, data in datasets.items():
        with servers.nginx(data.folder) as url:
            top, before = bench.call(peak, data.pattern_at(url), data.count, 10 if name == "base" else 1)
        table.add(name, [top], {"above the imports": top - before})
        if name != "base":
            table.require(f"{name} / base", table.ratio(name, "base"), at_most=1.1)
    yield table

    first, more = (2, 5) if bench.quick else (30, 200)
    with servers.nginx(datasets["base"].folder) as url, bench.process() as process:
        before, after = (process.call(abandon, datasets["base"].pattern_at(url), n) for n in (first, more))
    table = Table("abandoned", f"Growth over {more} iterators abandoned mid-epoch, over HTTP", "growth")
    table.method = f"after {first} that fill the allocator and the pools; memory may wander by 5%"
    for name in before:
        line = table.add(name, [after[name] - before[name]], {"before": before[name], "after": after[name]})
        table.require(name, line.median, at_most=round(0.05 * before[name]) if name == "MB" else 0)
    yield table
