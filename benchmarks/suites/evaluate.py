"""The JPEG evaluation recipe from disk."""

from collections.abc import Iterator

from benchmarks.contenders import IMAGE_LOADERS, Job
from benchmarks.harness.bench import Bench
from benchmarks.harness.race import Race, require_ratio
from benchmarks.harness.results import Table


def _race(bench: Bench) -> Race:
    title = "JPEG, antialiased resize 256, centre crop 224, batch: from disk"
    job = Job("evaluate", bench.data.photos(per_shard=None if bench.quick else 128))
    notes = dict.fromkeys(["litdata", "mosaic"], "own format")
    return Race("evaluate", title, job, IMAGE_LOADERS, tuned=True, notes=notes)


def prepare(bench: Bench) -> None:
    _race(bench).prepare(bench)


def run(bench: Bench) -> Iterator[Table]:
    table = _race(bench).run(bench)
    require_ratio(table, "shardline", "the fastest rival", 1.2)
    yield table
