"""The JPEG training recipe with three columns joined from tables, against none."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from time import perf_counter
from typing import Any

from benchmarks.contenders import SIDE, Job
from benchmarks.data import tables
from benchmarks.harness.bench import Bench
from benchmarks.harness.checks import WrongOutput
from benchmarks.harness.results import Table

PLAIN, JOINED = "no table", "three columns"
COLUMNS = ["score", "width", "caption"]


def check(batches: list[Any], count: int, columns: list[str]) -> None:
    """Every sample came once, with its own row."""
    rows = [row for batch in batches for row in zip(*(c if isinstance(c, list) else c.tolist() for c in batch))]
    expected = [(number, *map(tables.photo_row(number).get, columns)) for number in range(count)]
    if sorted(rows) != expected:
        raise WrongOutput("the samples did not each come once, with their own columns")


def passes(job: Job, table: str, seconds: float) -> dict[str, list[float]]:
    """Samples a second in each pass, for about so long. The cases take turns, after an untimed pass each."""
    import shardline as sl
    from benchmarks.contenders.shardline import raw

    def one_pass(name: str) -> float:
        start, columns = perf_counter(), COLUMNS if name == JOINED else []
        samples = raw(job).join(table, on="key", columns=columns) if columns else raw(job)
        decoded = samples.shuffle(job.window).decode(jpg=sl.image.random_resized_crop(SIDE, flip=True))
        pipeline = decoded.to_tuple("jpg", "cls", *columns).batched(job.batch).parallel(job.workers)
        batches = [batch[1:] for batch in pipeline]
        elapsed = perf_counter() - start
        pipeline.close()
        check(batches, job.dataset.count, columns)
        return job.dataset.count / elapsed

    names = [PLAIN, JOINED]
    for name in names:
        one_pass(name)
    rates: dict[str, list[float]] = {name: [] for name in names}
    end = perf_counter() + seconds
    while not rates[PLAIN] or perf_counter() < end:
        for name in names:
            rates[name].append(one_pass(name))
        names.reverse()
    return rates


def prepare(bench: Bench) -> str:
    return tables.of_photos(bench.cached, bench.data.photos())


def run(bench: Bench) -> Iterator[Table]:
    job = Job("train", bench.data.photos(), workers=len(bench.cores))
    bench.index(job.dataset.pattern)
    rates = bench.call(passes, job, prepare(bench), 0 if bench.quick else 12 * bench.rounds)
    table = Table("joined", "The JPEG training recipe, with a score, a width and a caption", "samples/s", PLAIN)
    table.method = f"{job.dataset.count:,} samples, indexed; a Parquet file for each shard, aligned anew in each pass; "
    table.method += f"parallel({job.workers}); {len(rates[PLAIN])} rounds of passes in one process"
    for name, values in rates.items():
        table.add(name, values)
    ratios = [joined / plain for joined, plain in zip(rates[JOINED], rates[PLAIN])]
    table.require(f"{JOINED} / {PLAIN}, the median over the rounds", statistics.median(ratios), at_least=0.95)
    yield table
