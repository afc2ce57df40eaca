"""The JPEG training recipe from nginx on loopback."""

from collections.abc import Iterator

from benchmarks.contenders import IMAGE_LOADERS, Job
from benchmarks.harness import servers
from benchmarks.harness.bench import Bench
from benchmarks.harness.race import Race
from benchmarks.harness.results import Table
from benchmarks.suites.train import TITLE, require_targets


def run(bench: Bench) -> Iterator[Table]:
    photos = bench.data.photos()
    notes = {"dali": "fed by WebDataset, as its own reader takes no HTTP URL"}
    with servers.nginx(photos.folder) as url:
        job = Job("train", photos, url)
        table = Race("train-http", f"{TITLE}: over HTTP", job, IMAGE_LOADERS, tuned=True, notes=notes).run(bench)
    require_targets(table)
    yield table
