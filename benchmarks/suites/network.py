"""Raw 110 kB samples in one process: from a slow server and from nginx."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from benchmarks.contenders import Job
from benchmarks.data.dataset import Dataset
from benchmarks.harness import servers
from benchmarks.harness.bench import Bench
from benchmarks.harness.environments import NotRun
from benchmarks.harness.race import Race, require_ratio
from benchmarks.harness.results import Table

CONTENDERS = ["shardline", "webdataset", "download"]
SLOW = "50 ms to first byte and 25 MB/s a connection"


def _datasets(bench: Bench) -> tuple[Dataset, Dataset]:
    """Many shards and one, both large enough that the start is a small part of a pass."""
    many = bench.data.repeated(bench.data.photos(2 if bench.quick else 12), 3)
    return many, bench.data.photos(1, many.count)


def prepare(bench: Bench) -> None:
    _datasets(bench)


def _connections(count: int, *names: str, **options: Any) -> dict[str, dict[str, Any]]:
    return {name: {"options": {"connections": count, **options}} for name in names}


def _slow(bench: Bench, name: str, title: str, data: Dataset) -> Table:
    take = 64 if bench.quick else 384
    changes = _connections(16, "shardline", "download") | {"webdataset": {"take": take}}
    notes = {
        "webdataset": f"one connection, timed on its first {take} samples",
        "shardline": "16 connections, and 16 x 8 MB of read-ahead",
    }
    notes["download"] = "limit: 8 MB ranges on 16 connections, no parsing"
    with servers.Faulty(bench, data.folder, latency=0.05, rate=25e6) as server:
        job = Job("raw", data, server.url)
        table = Race(name, title, job, CONTENDERS, cold=True, changes=changes, notes=notes).run(bench)
    require_ratio(table, "shardline", "webdataset", 10)
    require_ratio(table, "shardline", "download", 0.85)
    return table


def _nginx(bench: Bench, table: Table, data: Dataset) -> Table:
    with servers.nginx(data.folder) as url:
        job, changes = Job("raw", data, url), _connections(4, "download")
        table = Race(table.name, table.title, job, CONTENDERS, cold=True, changes=changes).run(bench)
    require_ratio(table, "shardline", "webdataset", 2.5)
    return table


def run(bench: Bench) -> Iterator[Table]:
    many, single = _datasets(bench)
    yield _slow(bench, "slow-server", f"Raw samples, {SLOW}", many)
    yield _slow(bench, "slow-server-one-shard", f"Raw samples of one shard with no index, {SLOW}", single)
    table = Table("nginx", "Raw samples from nginx on loopback", "samples/s")
    try:
        yield _nginx(bench, table, many)
    except NotRun as reason:
        table.skip("shardline", str(reason))
        yield table
