"""`parallel(mode="ray")` on a cluster on loopback: how well it fills 32 actors, and what is left for the trainer."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.util import find_spec
from itertools import islice
from typing import Any

import psutil

from benchmarks.contenders import Job
from benchmarks.harness.bench import Bench
from benchmarks.harness.environments import NotRun
from benchmarks.harness.results import Table
from benchmarks.harness.servers import _of_the_tests

WAIT, ACTORS, BATCH = 0.02, 32, 16
PATIENCE = 600


@contextmanager
def _cluster(cpus: int) -> Iterator[None]:
    """A cluster that claims so many CPUs, with this process's environment pointing at it."""
    local_ray = _of_the_tests("local_ray")
    with local_ray.confined(os.environ) as (outside, _), local_ray.cluster(outside, cpus, 1 << 30) as (env, _):
        os.environ.clear()
        os.environ.update(env)
        import ray

        try:
            yield
        finally:
            ray.shutdown()


def waiting(actors: int, rounds: int, seconds: float) -> list[float]:
    """Samples a second, once every actor has answered."""
    import shardline as sl

    def wait(number: int) -> tuple[int, int]:
        time.sleep(WAIT)
        return number, os.getpid()

    pipeline = sl.dataset(range(10**7)).map(wait).batched(BATCH).parallel(actors, mode="ray")
    with _cluster(actors), closing(pipeline):
        batches, seen, taken, rates = iter(pipeline), set[int](), 0, []

        def take(count: int) -> None:
            nonlocal taken
            for numbers, workers in islice(batches, count):
                if numbers.tolist() != list(range(taken, taken + BATCH)):
                    raise AssertionError(f"The batch after {taken} samples is {numbers.tolist()}.")
                seen.update(workers.tolist())
                taken += BATCH

        deadline = time.monotonic() + PATIENCE
        while len(seen) < actors:
            if time.monotonic() > deadline:
                raise TimeoutError(f"Only {len(seen)} actors have started.")
            take(1)
        take(4 * actors)
        count = actors * round(seconds / WAIT / BATCH)
        for _ in range(rounds):
            start = time.perf_counter()
            take(count)
            rates.append(count * BATCH / (time.perf_counter() - start))
    return rates


def _own_time(pipeline: Any, rounds: int, samples: int) -> tuple[list[float], int]:
    """This process's CPU time for a sample in µs, with its worker processes', and a sum of the first pass's pixels."""

    def used() -> float:
        children = [child for child in psutil.Process().children(recursive=True) if child not in others]
        return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in children)

    others, times = set(psutil.Process().children(recursive=True)), []
    with closing(pipeline):
        check = sum(int(images.sum()) for images, _ in pipeline)
        for _ in range(rounds):
            start, count = used(), 0
            while count < samples:
                count += sum(len(labels) for _, labels in pipeline)
            times.append((used() - start) / count * 1e6)
    return times, check


def deit(job: Job, rounds: int, samples: int) -> tuple[list[float], list[float]]:
    """`_own_time` with a local pool, and on Ray."""
    from benchmarks.contenders.shardline import deit as recipe

    local, expected = _own_time(recipe(job).parallel(2), rounds, samples)
    with _cluster(2):
        on_ray, found = _own_time(recipe(job).parallel(2, mode="ray"), rounds, samples)
    if found != expected:
        raise AssertionError("The images from Ray differ from those of the local pool.")
    return local, on_ray


def prepare(bench: Bench) -> None:
    bench.index(bench.data.photos().pattern)


def run(bench: Bench) -> Iterator[Table]:
    if find_spec("ray") is None:
        raise NotRun("ray is not installed")
    actors = 2 if bench.quick else ACTORS
    table = Table("ray-waiting", f"A stage that waits 20 ms a sample, on {actors} Ray actors", "samples/s", "the ideal")
    table.method = f"batches of {BATCH}, timed once every actor has started"
    table.add("shardline", bench.call(waiting, actors, bench.rounds, 1 if bench.quick else 4))
    table.add("the ideal", [actors / WAIT])
    table.require("shardline / the ideal", table.ratio("shardline", "the ideal"), at_least=0.9)
    yield table

    prepare(bench)
    data = bench.data.photos()
    job = Job("deit", data, window=min(1000, data.count // 2), workers=0)
    local, on_ray = bench.call(deit, job, bench.rounds, 1 if bench.quick else 2000)
    table = Table("ray-trainer", "The trainer's own CPU time for a sample of the DeiT recipe", "µs", "a local pool")
    table.method = "two workers, indexed shards; Ray's threads in the trainer count, and the cluster's processes do not"
    table.add("on Ray", on_ray)
    table.add("a local pool", local)
    table.require("on Ray / a local pool", table.ratio("on Ray", "a local pool"), at_most=0.1)
    yield table
