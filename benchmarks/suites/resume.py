"""The first batch after resuming at 90% of an epoch, and the size of the state."""

from __future__ import annotations

import gc
import json
from collections.abc import Iterator
from itertools import islice
from time import perf_counter
from typing import Any

from benchmarks.data.dataset import Dataset
from benchmarks.harness.bench import Bench
from benchmarks.harness.checks import WrongOutput
from benchmarks.harness.results import Table

BATCH = 64
INDEXES = {"no index": False, "indexed": True}


def _pipeline(data: Dataset, index: bool, window: int, *fields: str) -> Any:
    import shardline as sl

    return sl.shards(data.pattern, seed=0, index=index).shuffle(window).to_tuple(*fields).batched(BATCH)


def _first_batch(data: Dataset, index: bool, window: int, state: Any) -> tuple[float, list[bytes]]:
    gc.collect()
    start = perf_counter()
    pipeline = _pipeline(data, index, window, "jpg", "cls")
    if state is not None:
        pipeline.load_state_dict(state)
    batches = iter(pipeline)
    _, labels = next(batches)
    return (perf_counter() - start) * 1000, list(labels)


def starts(data: Dataset, index: bool, window: int, times: int) -> tuple[list[float], list[float]]:
    """Milliseconds to the first batch from the start, and from a state at 90%, turn about."""
    unbroken = _pipeline(data, index, window, "jpg", "cls")
    batches = iter(unbroken)
    for _ in islice(batches, int(0.9 * data.count / BATCH)):
        pass
    state = json.loads(json.dumps(unbroken.state_dict()))
    expected = list(next(batches)[1])
    del batches, unbroken
    cold, resumed = [], []
    for _ in range(times):
        cold.append(_first_batch(data, index, window, None)[0])
        elapsed, labels = _first_batch(data, index, window, state)
        if labels != expected:
            raise WrongOutput("the resumed batch is not that of the unbroken run")
        resumed.append(elapsed)
    return cold, resumed


def state_bytes(data: Dataset, index: bool, window: int) -> int:
    """The largest state of an epoch, as JSON."""
    pipeline = _pipeline(data, index, window, "cls")
    return max(len(json.dumps(pipeline.state_dict())) for _ in pipeline)


def _datasets(bench: Bench) -> dict[str, Dataset]:
    photos = bench.data.photos()
    return {"1x": photos, "10x": bench.data.repeated(photos, 10)}


def prepare(bench: Bench) -> None:
    _datasets(bench)


def run(bench: Bench) -> Iterator[Table]:
    datasets, small = _datasets(bench), bench.data.small()
    for data in (*datasets.values(), small):
        bench.index(data.pattern)
    # Small beside the data, or the last tenth of the epoch would be a part-filled window, and so quick.
    window = 16 if bench.quick else 192
    table = Table("resume", "The first batch after resuming at 90% of an epoch, and after a cold start", "ms")
    table.method = f"110 kB samples, not decoded; a window of {window}; 1x is {datasets['1x'].count:,} samples"
    sizes = Table("state-size", "The largest state in an epoch, as JSON", "bytes")
    with bench.process() as process:
        for kind, index in INDEXES.items():
            for scale, data in datasets.items():
                cold, resumed = process.call(starts, data, index, window, 3 * bench.rounds)
                case = f"{kind}, {scale}"
                lines = table.add(f"{case}, resumed", resumed), table.add(f"{case}, cold", cold)
                table.require(f"{case}, resumed / cold", table.ratio(*(line.name for line in lines)), at_most=1.5)
            for held in (100, 1000, 10_000):
                sizes.add(f"{kind}, window {held:,}", [process.call(state_bytes, small, index, held)])
    yield table
    sizes.require("the largest", max(line.values[0] for line in sizes.lines), at_most=4000)
    yield sizes
