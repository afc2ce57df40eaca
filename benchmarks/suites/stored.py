"""The training recipe from stored pixels."""

from collections.abc import Iterator

from benchmarks.contenders import STORED_SIDE, Job
from benchmarks.harness.bench import Bench
from benchmarks.harness.race import Race, require_ratio
from benchmarks.harness.results import Table


def run(bench: Bench) -> Iterator[Table]:
    job, small = Job("train", bench.data.photos(), workers=len(bench.cores)), bench.data.pixels(STORED_SIDE)
    size = f"{STORED_SIDE} × {STORED_SIDE}"
    entries = {
        "shardline-stored": ({"dataset": small}, f"uint8, from {size}"),
        "shardline-stored-whole": ({"dataset": bench.data.pixels()}, "uint8, from all of the photos' pixels"),
        "shardline-fused": ({"dataset": small, "recipe": "floats"}, f"float32, from {size}"),
        "turboloader": ({"recipe": "stored_floats"}, f"float32, from {size}, not antialiased"),
        "shardline": ({}, "uint8, from JPEG"),
    }
    changes, notes = ({name: entry[side] for name, entry in entries.items()} for side in (0, 1))
    table = Race("stored", "Crop and flip from stored pixels", job, list(entries), changes=changes, notes=notes).run(
        bench
    )
    require_ratio(table, "shardline-stored", "shardline", 3)
    require_ratio(table, "shardline-stored-whole", "shardline", 3)
    require_ratio(table, "shardline-fused", "turboloader", 1)
    yield table
