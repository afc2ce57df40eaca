"""The pause between epochs on the JPEG training recipe, in batches' time."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from benchmarks.contenders import CONTENDERS, Job
from benchmarks.harness import passes, tuning
from benchmarks.harness.bench import Bench
from benchmarks.harness.results import Table


def pauses(arrivals: Sequence[Sequence[float]]) -> list[float]:
    """From each epoch's last batch to the next one's first, over the mean time between other batches."""
    step = sum(epoch[-1] - epoch[0] for epoch in arrivals) / sum(len(epoch) - 1 for epoch in arrivals)
    return [(after[0] - before[-1]) / step for before, after in pairwise(arrivals)]


def run(bench: Bench) -> Iterator[Table]:
    table = Table("epochs", "The wait for an epoch's first batch, after the last one of the epoch before", "batches")
    table.method = "the JPEG training recipe from disk, with a consumer that never pauses; 1 is no pause at all"
    for name in ("shardline", "shardline-indexed", "webdataset"):
        if name not in bench.contenders:
            continue
        contender = CONTENDERS[name]
        job = tuning.best(bench, name, tuning.assign(bench, name, Job("train", bench.data.photos())))
        with bench.process(contender.env) as process:
            process.call(passes.begin, contender, job)
            first, *later = pauses(process.call(passes.arrivals, 2 + (bench.rounds if contender.role == "ours" else 1)))
        for line in (table.add(f"{name}, first boundary", [first]), table.add(f"{name}, later ones", later)):
            if contender.role == "ours":
                table.require(line.name, line.median, at_most=2)
    yield table
