"""Small samples and the JPEG recipe from MDS files, against MosaicML Streaming on the same files."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.contenders import Job
from benchmarks.harness import tuning
from benchmarks.harness.bench import Bench
from benchmarks.harness.race import Race, require_ratio
from benchmarks.harness.results import Table
from benchmarks.suites import small, train

OURS, THEIRS = "shardline-mds", "mosaic"
TARGETS = {"small": 3, "train": 2}


def _races(bench: Bench) -> Iterator[Race]:
    for race in small._race(bench), train._race(bench):
        title = f"{race.title}; from the same MDS files"
        yield replace(race, name=f"mds_{race.name}", title=title, contenders=[OURS, THEIRS], thorough=False)


def prepare(bench: Bench) -> None:
    """Their writer makes the files, even if only ours is to run."""
    for race in _races(bench):
        trials = [] if bench.quick else [tuning.trial_data(bench, race.job.recipe)]
        for dataset in race.job.dataset, *trials:
            tuning.assign(bench, THEIRS, Job(race.job.recipe, dataset))


def run(bench: Bench) -> Iterator[Table]:
    prepare(bench)
    for race in _races(bench):
        table = race.run(bench)
        require_ratio(table, OURS, THEIRS, TARGETS[race.job.recipe])
        yield table
