"""What the always-on statistics and the watchdog cost on the JPEG training recipe."""

from __future__ import annotations

import cProfile
import pstats
import statistics
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace
from typing import Any
from unittest import mock

from benchmarks.contenders import Job
from benchmarks.harness.bench import Bench
from benchmarks.harness.checks import WrongOutput
from benchmarks.harness.results import Table


def _nothing(*_: Any) -> None:
    pass


def _without_statistics() -> ExitStack:
    """Take out the counting, the clocks, the watchdog and its marks. The calls to these stubs remain."""
    from shardline.engine.running.counters import Meter
    from shardline.engine.running.watchdog import Busy, Watchdog

    stubs = ExitStack()
    stubs.enter_context(mock.patch.object(Meter, "add", _nothing))
    stubs.enter_context(mock.patch.object(Watchdog, "start", _nothing))
    stubs.enter_context(mock.patch.multiple(Busy, __init__=_nothing, __enter__=_nothing, __exit__=_nothing))
    clockless = SimpleNamespace(**vars(time) | {"perf_counter": float})
    # The clock of `running.program` stays: it also sizes the tasks, so the engine needs it in any case.
    for name in ("engine.progress", "engine.operators.source", "engine.operators.parts", "engine.operators.samples"):
        stubs.enter_context(mock.patch.object(sys.modules[f"shardline.{name}"], "time", clockless))
    return stubs


def _one_pass(job: Job, counting: bool) -> tuple[float, float]:
    """Samples a second, and CPU microseconds a sample."""
    from benchmarks.contenders.shardline import train

    pipeline = train(job)
    with ExitStack() if counting else _without_statistics():
        wall, cpu = time.perf_counter(), time.process_time()
        samples = sum(len(labels) for _, labels in pipeline)
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    pipeline.close()
    counted = pipeline.stats().as_dict()["data/Decode/items"]
    if samples != job.dataset.count or counted != samples * counting:
        raise WrongOutput(f"{samples} samples came of {job.dataset.count}, and {counted} were counted")
    return samples / wall, cpu / samples * 1e6


def pairs(job: Job, seconds: float) -> list[list[tuple[float, float]]]:
    """Passes with and without statistics, each going first in turn, for about so long."""
    _one_pass(job, True)
    found: list[list[tuple[float, float]]] = []
    start = time.perf_counter()
    while len(found) < 2 or len(found) % 2 or time.perf_counter() - start < seconds:
        results = {counting: _one_pass(job, counting) for counting in ((True, False), (False, True))[len(found) % 2]}
        found.append([results[True], results[False]])
    return found


def profiled(job: Job) -> float:
    """The percentage of a pass on one thread that cProfile finds in the counts, the marks and the clock."""
    from benchmarks.contenders.shardline import train

    pipeline, profile = train(job), cProfile.Profile()
    profile.runcall(deque, pipeline, 0)
    found: Any = pstats.Stats(profile)
    own = sum(
        seconds
        for (file, _, name), (_, _, _, seconds, _) in found.stats.items()
        if file.endswith(("core/meter.py", "core/watchdog.py")) or "perf_counter" in name
    )
    return float(100 * own / found.total_tt)


def run(bench: Bench) -> Iterator[Table]:
    job = Job("train", bench.data.photos(), workers=len(bench.cores))
    measured = bench.call(pairs, job, 0 if bench.quick else 15 * bench.rounds)
    table = Table("statistics_cost", "Always-on statistics on the JPEG training recipe", "samples/s", "stubbed out")
    table.method = f"parallel({job.workers}); {len(measured)} pairs of passes in one process"
    for name, passes in zip(("shardline", "stubbed out"), zip(*measured)):
        rates, cpu = zip(*passes)
        table.add(name, rates, {"CPU µs a sample": statistics.median(cpu)})
    costs = [100 * (without[0] / counting[0] - 1) for counting, without in measured]
    table.lines[0].note = f"the pairs' costs range from {min(costs):.1f}% to {max(costs):.1f}%"
    table.require("% of time, the median over the pairs", statistics.median(costs), at_most=2)
    share = bench.call(profiled, replace(job, workers=0))
    table.require("% of time by cProfile, which timing noise does not swamp", share, at_most=2)
    yield table
