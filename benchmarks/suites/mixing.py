"""Distinct classes per batch on class-sorted shards, simulated from each loader's order."""

from __future__ import annotations

import random
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from benchmarks.data import synthetic
from benchmarks.harness.bench import Bench
from benchmarks.harness.results import Table

BATCH, PER_CLASS, STEPS = 256, 1000, 40
SMALL_BLOCK = 400_000


def perfect(classes: int) -> float:
    """The expected distinct classes in a batch drawn without replacement."""
    absent = 1.0
    for drawn in range(BATCH):
        absent *= 1 - PER_CLASS / (classes * PER_CLASS - drawn)
    return classes * (1 - absent)


def ours(folder: Path, classes: int, window: int, options: dict[str, int]) -> float:
    """The mean over steps spread through an epoch."""
    import shardline as sl

    pipeline = sl.shards(synthetic.pattern(folder, classes), seed=0, **options).shuffle(window).batched(BATCH)
    steps = random.Random(0).sample(range(len(pipeline) - 1), STEPS)
    return fmean(len({int(key) // PER_CLASS for key in pipeline.keys(step, epoch=0)}) for step in steps)


def theirs(classes: int, window: int, workers: int) -> float:
    """The mean over an epoch of WebDataset's own shuffle stage, with shuffled shards dealt to its workers."""
    import webdataset as wds

    shards = random.Random(0).sample(range(classes), classes)
    counts = []
    for worker in range(workers):
        shuffle = wds.shuffle(window // workers, initial=window // workers, rng=random.Random(worker))
        order = list(shuffle(shard for shard in shards[worker::workers] for _ in range(PER_CLASS)))
        counts += [len(set(order[at : at + BATCH])) for at in range(0, len(order) - BATCH + 1, BATCH)]
    return fmean(counts)


def _index(bench: Bench, classes: int) -> Path:
    name = f"class-sorted-{classes}x{PER_CLASS}"
    return bench.cached(name, lambda folder: bench.call(synthetic.write_index, folder, classes, PER_CLASS))


def prepare(bench: Bench) -> None:
    _index(bench, 30 if bench.quick else 1000)


def run(bench: Bench) -> Iterator[Table]:
    classes, window = (30 if bench.quick else 1000), 10_000
    folder = _index(bench, classes)
    table = Table("mixing", f"Distinct classes in a batch of {BATCH}", "classes", "a perfect shuffle")
    table.method = f"{classes:,} shards, each one class of {PER_CLASS:,} samples of 110 kB"
    table.method += f"; a window of {window:,} in all; simulated"
    table.add("a perfect shuffle", [perfect(classes)])
    cases = {
        "default blocks": ({}, 0.8),
        f"block_bytes={SMALL_BLOCK:_}": ({"block_bytes": SMALL_BLOCK}, 0.95),
    }
    with bench.process() as process:
        for case, (options, share) in cases.items():
            line = table.add(f"shardline-indexed, {case}", [process.call(ours, folder, classes, window, options)])
            table.require(f"{case} / perfect", table.ratio(line.name, table.baseline), at_least=share)
        if "webdataset" in bench.contenders:
            for workers in (1, 8):
                table.add(f"webdataset, num_workers={workers}", [process.call(theirs, classes, window, workers)])
    yield table
