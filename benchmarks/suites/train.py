"""The JPEG training recipe from disk, with peak memory and the time to the first batch."""

from collections.abc import Iterator

from benchmarks.contenders import IMAGE_LOADERS, Job
from benchmarks.harness.bench import Bench
from benchmarks.harness.race import PEAK, Race, require_ratio
from benchmarks.harness.results import Table

TITLE = "Shuffle, JPEG, antialiased random resized crop 224, flip, batch"


def _race(bench: Bench) -> Race:
    job, contenders = Job("train", bench.data.photos()), ["shardline-indexed", *IMAGE_LOADERS, "entropy"]
    return Race("train", f"{TITLE}: from disk", job, contenders, tuned=True, thorough=True)


def require_targets(table: Table) -> None:
    require_ratio(table, "shardline", "webdataset", 2.3)
    require_ratio(table, "shardline", "dali", 1.6)
    require_ratio(table, "shardline", "the fastest rival", 1.2)
    table.require("peak memory / webdataset's", table.ratio("shardline", "webdataset", PEAK), at_most=1)


def prepare(bench: Bench) -> None:
    _race(bench).prepare(bench)


def run(bench: Bench) -> Iterator[Table]:
    table = _race(bench).run(bench)
    require_targets(table)
    yield table
