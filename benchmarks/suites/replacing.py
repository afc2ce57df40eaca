"""The JPEG training recipe with 1% bad samples under on_error="replace", against clean data."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from time import perf_counter

from benchmarks.contenders import Job
from benchmarks.data.photos import is_spoiled
from benchmarks.harness.bench import Bench
from benchmarks.harness.checks import WrongOutput
from benchmarks.harness.results import Table

CLEAN, CLEAN_REPLACING, DIRTY = "clean", 'clean, "replace"', '1% bad, "replace"'


def check(labels: Sequence[int], count: int, spoiled: bool) -> None:
    """Every slot is filled, every good sample came, and no bad one."""
    good = {number for number in range(count) if not (spoiled and is_spoiled(number))}
    if len(labels) != count or set(labels) != good:
        raise WrongOutput(f"{len(labels)} samples came, {len(set(labels))} distinct, of {count} with {len(good)} good")


def passes(jobs: dict[str, Job], seconds: float) -> dict[str, list[float]]:
    """Samples a second in each pass, for about so long. The cases take turns, after an untimed pass each."""
    from benchmarks.contenders.shardline import train

    def one_pass(name: str) -> float:
        start, pipeline = perf_counter(), train(jobs[name])
        batches = [labels for _, labels in pipeline]
        elapsed = perf_counter() - start
        pipeline.close()
        if len(batches) != len(pipeline):
            raise WrongOutput(f"{len(batches)} batches came, and len() says {len(pipeline)}")
        check([label for labels in batches for label in labels.tolist()], jobs[name].dataset.count, name == DIRTY)
        return jobs[name].dataset.count / elapsed

    names = list(jobs)
    for name in names:
        one_pass(name)
    rates: dict[str, list[float]] = {name: [] for name in names}
    end = perf_counter() + seconds
    while not rates[CLEAN] or perf_counter() < end:
        for name in names:
            rates[name].append(one_pass(name))
        names.append(names.pop(0))
    return rates


def prepare(bench: Bench) -> None:
    bench.data.photos()
    bench.data.photos(spoiled=True)


def run(bench: Bench) -> Iterator[Table]:
    clean = Job("train", bench.data.photos(), workers=len(bench.cores))
    replacing = replace(clean, options={"on_error": "replace"})
    jobs = {
        CLEAN: clean,
        CLEAN_REPLACING: replacing,
        DIRTY: replace(replacing, dataset=bench.data.photos(spoiled=True)),
    }
    for job in jobs.values():
        bench.index(job.dataset.pattern)
    rates = bench.call(passes, jobs, 0 if bench.quick else 15 * bench.rounds)
    table = Table("replacing", "The JPEG training recipe, with bad samples replaced", "samples/s", CLEAN)
    table.method = f"{clean.dataset.count:,} samples, indexed; half of the bad are cut short, half are no image; "
    table.method += f"parallel({clean.workers}); {len(rates[CLEAN])} rounds of passes in one process"
    for name, values in rates.items():
        table.add(name, values)
    ratios = [dirty / good for dirty, good in zip(rates[DIRTY], rates[CLEAN])]
    table.require(f"{DIRTY} / {CLEAN}, the median over the rounds", statistics.median(ratios), at_least=0.95)
    yield table
