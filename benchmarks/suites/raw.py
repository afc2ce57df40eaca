"""Raw samples from disk on one core: three small members, and 110 kB."""

from collections.abc import Iterator

from benchmarks.contenders import Job
from benchmarks.harness.bench import Bench
from benchmarks.harness.race import Race, require_ratio
from benchmarks.harness.results import Table

CONTENDERS = ["shardline", "shardline-indexed", "webdataset", "read"]


def _races(bench: Bench) -> tuple[Race, Race]:
    small, large = Job("raw", bench.data.small()), Job("raw", bench.data.photos())
    return (
        Race("raw-small", "Raw samples of three small members, one core", small, CONTENDERS, cores=1),
        Race("raw-large", "Raw samples of 110 kB, one core", large, CONTENDERS, cores=1),
    )


def prepare(bench: Bench) -> None:
    for race in _races(bench):
        race.prepare(bench)


def run(bench: Bench) -> Iterator[Table]:
    small, large = _races(bench)
    table = small.run(bench)
    require_ratio(table, "shardline", "webdataset", 20)
    require_ratio(table, "shardline-indexed", "webdataset", 50)
    yield table
    table = large.run(bench)
    require_ratio(table, "shardline", "webdataset", 8)
    require_ratio(table, "shardline", "read", 0.8)
    yield table
