"""Small samples: shuffle, decode json, txt and cls, batch."""

from collections.abc import Iterator

from benchmarks.contenders import Job
from benchmarks.harness.bench import Bench
from benchmarks.harness.race import Race, require_ratio
from benchmarks.harness.results import Table

CONTENDERS = ["shardline", "shardline-indexed", "webdataset", "dali", "spdl", "litdata", "mosaic", "energon"]
NOTES = {
    "dali": "fields decoded in Python, as it has no operator for them",
    "litdata": "own format, with native values in place of JSON; holds no window",
}


def _race(bench: Bench) -> Race:
    title = "Small samples: shuffle, decode json, txt and cls, batch"
    job = Job("small", bench.data.small(), batch=256)
    return Race("small", title, job, CONTENDERS, tuned=True, notes=NOTES)


def prepare(bench: Bench) -> None:
    _race(bench).prepare(bench)


def run(bench: Bench) -> Iterator[Table]:
    table = _race(bench).run(bench)
    require_ratio(table, "shardline", "webdataset", 10)
    require_ratio(table, "shardline", "the fastest rival", 1)
    yield table
