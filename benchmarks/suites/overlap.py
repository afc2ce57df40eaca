"""One worker beside a training step that holds the GIL, as a share of the ideal overlap."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator
from time import perf_counter

from benchmarks.contenders import Job
from benchmarks.harness.bench import Bench
from benchmarks.harness.checks import WrongOutput
from benchmarks.harness.environments import NotRun
from benchmarks.harness.results import Table

STEP_OVER_LOADING = 1.25


def pure_python(count: int) -> None:
    total = 0
    for number in range(count):
        total += number * number


def tiny_torch_calls(count: int) -> None:
    import torch

    value = torch.ones(4)
    for _ in range(count):
        value = value * 1.0


def shares(job: Job, step: Callable[[int], None], rounds: int) -> list[float]:
    """In each round, the time of a pass's steps alone over their time in the loop. Ideally the loop never waits."""
    from benchmarks.contenders import shardline

    pipeline = getattr(shardline, job.recipe)(job)

    def timed(work: Callable[[], object]) -> float:
        start = perf_counter()
        work()
        return perf_counter() - start

    def loop(count: int) -> float:
        """Seconds a step, after the first batch, which has no step to overlap with."""
        batches = iter(pipeline)
        labels, steps = next(batches)[1].tolist(), 0
        start = perf_counter()
        step(count)
        for _, column in batches:
            labels += column.tolist()
            step(count)
            steps += 1
        seconds = perf_counter() - start
        if sorted(labels) != list(range(job.dataset.count)):
            raise WrongOutput("a pass did not give every sample once")
        return seconds / (steps + 1)

    def alone(count: int) -> float:
        return statistics.mean(timed(lambda: step(count)) for _ in range(16))

    loop(0)
    found = []
    for _ in range(rounds):
        count = int(10_000 * STEP_OVER_LOADING * loop(0) / alone(10_000))
        before, beside, after = alone(count), loop(count), alone(count)
        found.append((before + after) / 2 / beside)
    return found


def run(bench: Bench) -> Iterator[Table]:
    if len(bench.cores) < 2:
        raise NotRun("overlap needs two cores")
    table = Table("overlap", "One worker beside a step that takes 1.25 times a batch's loading", "of the ideal")
    for recipe in ("train", "floats"):
        for step in (pure_python, tiny_torch_calls):
            job = Job(recipe, bench.data.photos(), workers=1, options={"index": False})
            line = table.add(
                f"{recipe}, {step.__name__.replace('_', ' ')}", bench.call(shares, job, step, bench.rounds)
            )
            table.require(line.name, line.median, at_least=0.9)
    yield table
