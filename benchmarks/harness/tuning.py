"""Each contender's best worker count and variant: found by a short trial, and remembered."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from benchmarks.contenders import CONTENDERS, Job
from benchmarks.data.dataset import Dataset
from benchmarks.harness import passes
from benchmarks.harness.bench import Bench
from benchmarks.harness.environments import HOME

# A later candidate has to win by more than a short trial's noise.
MARGIN = 1.03

_tried: set[str] = set()


def assign(bench: Bench, name: str, job: Job) -> Job:
    """The job as this contender runs it: with its options, and its own format or index made."""
    contender = CONTENDERS[name]
    job = replace(job, options=contender.variants[0] | contender.options | job.options)
    if name == "shardline-indexed":
        bench.index(job.dataset.pattern)
    if not contender.converts:
        return job

    def convert(folder: Any) -> None:
        with bench.process(contender.env) as process:
            process.call(passes.convert, contender, job.dataset, folder)

    return replace(job, converted=bench.cached(f"{job.dataset.folder.name}-{name}", convert))


def trial_data(bench: Bench, recipe: str) -> Dataset:
    """A few batches for each worker."""
    return bench.data.small(256) if recipe == "small" else bench.data.photos(per_shard=64)


def best(bench: Bench, name: str, job: Job) -> Job:
    """The assigned job, with the settings that were fastest for this contender on this many cores."""
    cores = len(bench.cores)
    if bench.quick or CONTENDERS[name].role == "limit":
        return replace(job, workers=cores)
    # Recipes of the same kind share a trial, as do shardline's two rows.
    recipe = "train" if job.recipe == "evaluate" else job.recipe
    name = name.removesuffix("-indexed")
    if (name, recipe) == ("webdataset", "own_map"):
        recipe = "train"

    def trial() -> dict[str, Any]:
        counts = [cores, 0, cores * 3 // 2] if recipe == "small" else [cores, cores * 3 // 2, cores * 2]
        counts += [cores * 3 // 4] if cores >= 8 else []
        short = assign(bench, name, Job(recipe, trial_data(bench, recipe), window=256))
        return _trial(bench, name, short, list(dict.fromkeys(counts)))

    winner = remembered(bench, f"{name} {recipe}", trial)
    return replace(job, workers=winner["workers"], options=job.options | winner["variant"])


def remembered(bench: Bench, name: str, trial: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """What the named trial found on this many cores. It runs once, and again under --retune."""
    path, key = HOME / "workers.json", f"{name} {len(bench.cores)} cores"
    found: dict[str, dict[str, Any]] = json.loads(path.read_text()) if path.exists() else {}
    if key not in found or (bench.retune and key not in _tried):
        found[key] = trial()
        print(f"Trial of {key}: {found[key]}", file=sys.stderr)
        path.write_text(json.dumps(found, indent=1))
        _tried.add(key)
    return found[key]


def _trial(bench: Bench, name: str, job: Job, counts: Sequence[int]) -> dict[str, Any]:
    contender = CONTENDERS[name]
    variants = ({},) if job.recipe == "small" else contender.variants
    winner: dict[str, Any] = {"rate": 0}
    with bench.process(contender.env) as process:

        def attempt(workers: int, variant: dict[str, Any]) -> float:
            process.call(passes.begin, contender, replace(job, workers=workers, options=job.options | variant))
            process.call(passes.check)
            rate = float(process.call(passes.rate, 0.5))
            if rate > winner["rate"] * MARGIN:
                winner.update(rate=round(rate), workers=workers, variant=variant)
            return rate

        for variant in variants:
            attempt(counts[0], variant)
        for workers in counts[1:]:
            # Twice the cores is worth a try only if the count below it helped.
            if workers < 2 * counts[0] or winner["workers"] > counts[0]:
                attempt(workers, winner["variant"])
    return winner
