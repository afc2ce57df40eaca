"""The JPEG training recipe on loose files: from disk against ImageFolder, and from a slow server against fsspec."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from benchmarks.contenders import Job
from benchmarks.harness import servers, tuning
from benchmarks.harness.bench import Bench
from benchmarks.harness.environments import HOME
from benchmarks.harness.race import Race, require_ratio
from benchmarks.harness.results import Table
from benchmarks.suites.network import SLOW
from benchmarks.suites.train import TITLE

OURS, FOLDER, FSSPEC, BATCHES = "shardline-files", "imagefolder", "fsspec", "fsspec-batches"
CONNECTIONS = 128


def _disk(bench: Bench) -> Race:
    job = Job("train", bench.data.photos())
    return Race("loose", f"{TITLE}: loose files on disk", job, [OURS, FOLDER], tuned=True)


def _slow(bench: Bench, url: str) -> Race:
    cores = len(bench.cores)
    job, workers = Job("train", bench.data.photos(), url, cores), 4 * cores
    changes: dict[str, dict[str, Any]] = {
        OURS: {"options": {"connections": CONNECTIONS, "read_ahead": CONNECTIONS << 20}},
        FSSPEC: {"workers": workers, "dataset": bench.data.photos(2, workers * job.batch // 2)},
        BATCHES: {"workers": 2 * cores},
    }
    notes = {
        OURS: f"{CONNECTIONS} connections, {cores} threads",
        FSSPEC: f"a file at a time in each of {workers} workers, timed on one batch each; more workers give more",
        BATCHES: f"a batch's files at once, by __getitems__, in each of {2 * cores} workers",
    }
    title = f"{TITLE}: loose files, {SLOW}"
    return Race("loose-slow-server", title, job, [OURS, BATCHES, FSSPEC], cold=True, changes=changes, notes=notes)


def prepare(bench: Bench) -> None:
    for race in (_disk(bench), _slow(bench, "")):
        race.prepare(bench)
        for name in race.contenders:
            job = tuning.assign(bench, name, replace(race.job, **race.changes.get(name, {})))
            if race.tuned:
                tuning.best(bench, name, job)


def _described(table: Table, race: Race, passes: str) -> Table:
    data = race.job.dataset
    table.method = f"{data.count:,} files, {data.nbytes / 1e6:,.0f} MB, fully shuffled; batches of {race.job.batch}; "
    table.method += f"whole passes, {passes}"
    return table


def run(bench: Bench) -> Iterator[Table]:
    race = _disk(bench)
    table = _described(race.run(bench), race, "after the first")
    require_ratio(table, OURS, FOLDER, 2.3)
    yield table
    with servers.Faulty(bench, HOME / "data", latency=0.05, rate=25e6) as server:
        race = _slow(bench, server.url)
        table = _described(race.run(bench), race, "each from a cold start and a CSV listing")
    require_ratio(table, OURS, FSSPEC, 10)
    require_ratio(table, OURS, BATCHES, 10)
    yield table
