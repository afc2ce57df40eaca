"""One worker beside a training step that holds the GIL, as a share of the ideal overlap."""

from __future__ import annotations

import statistics
from collections import deque
from collections.abc import Callable, Iterator
from time import perf_counter, process_time, thread_time

from benchmarks.contenders import Job
from benchmarks.harness.bench import Bench
from benchmarks.harness.checks import WrongOutput
from benchmarks.harness.environments import NotRun
from benchmarks.harness.results import Table

STEP_OVER_LOADING = 1.25
PIECE = 500


def pure_python(count: int) -> None:
    total = 0
    for number in range(count):
        total += number * number


def tiny_torch_calls(count: int) -> None:
    import torch

    value = torch.ones(4)
    for _ in range(count):
        value = value * 1.0


def shares(job: Job, step: Callable[[int], None], rounds: int) -> list[tuple[float, float]]:
    """For each round, the share of the loop's time in which the step runs, and its rate there over its rate alone.

    The second is lower where the cores share hardware, so that any work on one slows the other. A machine's speed also
    drifts, so each step is sized by the processor time that the latest batches took to load.
    """
    from benchmarks.contenders import shardline

    pipeline = getattr(shardline, job.recipe)(job)

    def work(seconds: float) -> int:
        """Run the step for so much processor time. Returns how far it got."""
        done, end = 0, thread_time() + seconds
        while thread_time() < end:
            step(PIECE)
            done += PIECE
        return done

    def loop(loading: deque[float]) -> tuple[float, float]:
        """The share and the step's rate. The clock starts at the first batch, which nothing overlaps."""
        labels, running, done, start, used = [], 0.0, 0, 0.0, 0.0
        for _, column in pipeline:
            start, used = start or perf_counter(), used or process_time()
            labels += column.tolist()
            began = thread_time()
            done += work(STEP_OVER_LOADING * statistics.mean(loading))
            took = thread_time() - began
            if len(labels) < job.dataset.count - 4 * job.batch:  # At the end there is nothing left to load.
                loading.append(process_time() - used - took)
            running, used = running + took, process_time()
        seconds = perf_counter() - start
        if sorted(labels) != list(range(job.dataset.count)):
            raise WrongOutput("a pass did not give every sample once")
        return running / seconds, done / seconds

    began = process_time()
    batches = sum(1 for _ in pipeline)
    loading, found = deque([(process_time() - began) / batches] * 8, 8), []
    loop(loading)
    for _ in range(rounds):
        before, (share, rate), after = work(1), loop(loading), work(1)
        found.append((share, rate / ((before + after) / 2)))
    return found


def run(bench: Bench) -> Iterator[Table]:
    if len(bench.cores) < 2:
        raise NotRun("overlap needs two cores")
    table = Table("overlap", "One worker beside a step that takes 1.25 times a batch's loading", "step running")
    table.method = "the share of the loop's time in which the step has a core and the GIL; ideally 1"
    for recipe in ("train", "floats"):
        for step in (pure_python, tiny_torch_calls):
            job = Job(recipe, bench.data.photos(), workers=1, options={"index": False})
            running, idle = zip(*bench.call(shares, job, step, bench.rounds))
            name = f"{recipe}, {step.__name__.replace('_', ' ')}"
            line = table.add(name, running, {"of its rate on an idle machine": statistics.median(idle)})
            table.require(name, line.median, at_least=0.9)
    yield table
