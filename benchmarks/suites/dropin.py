"""One WebDataset program with only the import swapped: raw samples from disk on one core."""

from collections.abc import Iterator

from benchmarks.contenders import Job
from benchmarks.harness.bench import Bench
from benchmarks.harness.race import Race, require_ratio
from benchmarks.harness.results import Table

CONTENDERS = ["shardline-dropin", "webdataset"]


def _races(bench: Bench) -> list[tuple[Race, float]]:
    small, large = Job("raw", bench.data.small()), Job("raw", bench.data.photos())
    return [
        (Race("dropin-small", "The import swapped: small raw samples, one core", small, CONTENDERS, cores=1), 10),
        (Race("dropin-large", "The import swapped: raw samples of 110 kB, one core", large, CONTENDERS, cores=1), 5),
    ]


def prepare(bench: Bench) -> None:
    for race, _ in _races(bench):
        race.prepare(bench)


def run(bench: Bench) -> Iterator[Table]:
    for race, target in _races(bench):
        table = race.run(bench)
        require_ratio(table, "shardline-dropin", "webdataset", target)
        yield table
