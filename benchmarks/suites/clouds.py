"""S3, GCS and Azure, emulated on loopback: the requests for ranges, and raw samples against bare downloads."""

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

# A table's name, its server in the tests, what that stands for, and the client.
CLOUDS = [
    ("s3", "seaweedfs", "SeaweedFS as S3", "s3fs"),
    ("gcs", "gcs", "gcp-storage-emulator as GCS", "gcsfs"),
    ("azure", "azurite", "Azurite as Azure", "adlfs"),
]
RANGES, LENGTH, CONNECTIONS = 16, 4096, 8


def _dataset(bench: Bench, name: str) -> Dataset:
    """SeaweedFS is fast enough to need more, so that the start is a small part of a pass."""
    photos = bench.data.photos(2 if bench.quick else 12)
    return bench.data.repeated(photos, 3) if name == "s3" else photos


def prepare(bench: Bench) -> None:
    _dataset(bench, "s3")


def _read_ranges(url: str, options: dict[str, Any], starts: range) -> list[bytes]:
    from shardline.sources.storage import Storage

    with Storage(options) as storage:
        return storage.read_ranges(url, [(at, at + LENGTH) for at in starts], storage.seen(url))


def _requests(bench: Bench, server: Any, data: Dataset) -> int:
    path = data.paths[0]
    stored = path.read_bytes()
    starts = range(0, len(stored), len(stored) // RANGES)[:RANGES]
    with servers.relayed(server) as relay:
        found = bench.call(_read_ranges, f"{server.url}/{path.name}", relay.options, starts)
    if found != [stored[at : at + LENGTH] for at in starts]:
        raise AssertionError(f"{server.url} gave wrong bytes")
    return len(relay.requests)


def _race(bench: Bench, table: Table, server: Any, client: str, data: Dataset) -> Table:
    names = ["shardline", "download"]
    changes = {name: {"options": {"connections": CONNECTIONS, "storage_options": server.options}} for name in names}
    notes = {
        "shardline": f"{CONNECTIONS} connections",
        "download": f"limit: 8 MB ranges by {client} on {CONNECTIONS} connections",
    }
    race = Race(table.name, table.title, Job("raw", data, server.url), names, cold=True, changes=changes, notes=notes)
    table = race.run(bench)
    require_ratio(table, "shardline", "download", 0.8)
    return table


def run(bench: Bench) -> Iterator[Table]:
    requests = Table("cloud-requests", f"Requests for {RANGES} ranges of one object, counted by a proxy", "requests")
    for name, kind, what, client in CLOUDS:
        data = _dataset(bench, name)
        table = Table(name, f"Raw samples from {what} on loopback", "samples/s")
        try:
            with servers.cloud(kind, data.paths) as server:
                requests.add(name, [count := _requests(bench, server, data)])
                requests.require(f"requests on {name}", count, at_most=RANGES + 2)
                table = _race(bench, table, server, client, data)
        except NotRun as reason:
            table.skip("shardline", str(reason))
            requests.skip(name, str(reason))
        yield table
    yield requests
