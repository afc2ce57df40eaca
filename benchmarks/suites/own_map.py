"""A user's own Pillow and torchvision transform, in processes."""

from collections.abc import Iterator

from benchmarks.contenders import Job
from benchmarks.harness.bench import Bench
from benchmarks.harness.race import Race, require_ratio
from benchmarks.harness.results import Table


def run(bench: Bench) -> Iterator[Table]:
    title = "The training recipe as a user's own Pillow and torchvision map, in processes"
    job = Job("own_map", bench.data.photos())
    table = Race("own-map", title, job, ["shardline", "webdataset"], tuned=True).run(bench)
    require_ratio(table, "shardline", "webdataset", 1.25)
    table.require("first batch / webdataset's", table.ratio("shardline", "webdataset", "first batch ms"), at_most=2)
    yield table
