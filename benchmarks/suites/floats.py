"""The training recipe to normalised floats on the CPU."""

from collections.abc import Iterator

from benchmarks.contenders import Job
from benchmarks.harness.bench import Bench
from benchmarks.harness.race import Race, require_ratio
from benchmarks.harness.results import Table


def run(bench: Bench) -> Iterator[Table]:
    job = Job("floats", bench.data.photos(), workers=len(bench.cores))
    names = ["shardline-to-device", "shardline-fused", "turboloader", "shardline"]
    title, uint8 = "JPEG, crop and flip to normalised float32 on the CPU", {"shardline": {"recipe": "train"}}
    table = Race("floats", title, job, names, changes=uint8, notes={"shardline": "uint8"}).run(bench)
    for name in names[:2]:
        require_ratio(table, name, "shardline", 0.85)
        require_ratio(table, name, "turboloader", 1.7)
    yield table
