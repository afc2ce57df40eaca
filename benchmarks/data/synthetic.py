"""Indexes of shards that do not exist: enough to plan an epoch, and to list its keys."""

from __future__ import annotations

from pathlib import Path

SAMPLE_BYTES = 110_080


def _name(shard: int) -> str:
    return f"shard-{shard:06}.tar"


def pattern(folder: Path, shards: int) -> str:
    return f"{folder}/shard-{{000000..{shards - 1:06}}}.tar"


def write_manifest(folder: Path, shards: int, per_shard: int) -> None:
    """A manifest alone."""
    from shardline.sources.shards import Entry, manifest

    entries = (Entry(_name(n), per_shard, per_shard * SAMPLE_BYTES + 1024, 0, n, n) for n in range(shards))
    (folder / manifest.NAME).write_bytes(manifest.encode(entries))


def write_index(folder: Path, shards: int, per_shard: int) -> None:
    """A manifest and sidecars. Each sample's key is its number."""
    from shardline.sources.shards import manifest, sidecar

    entries = []
    for shard in range(shards):
        builder = sidecar.Builder()
        for row in range(per_shard):
            start = row * SAMPLE_BYTES
            members = [("jpg", start + 512, SAMPLE_BYTES - 512, 0)]
            builder.add(str(shard * per_shard + row), start, start + SAMPLE_BYTES, members)
        entry, content = builder.finish(_name(shard), per_shard * SAMPLE_BYTES + 1024, 0)
        (folder / (entry.name + sidecar.SUFFIX)).write_bytes(content)
        entries.append(entry)
    (folder / manifest.NAME).write_bytes(manifest.encode(entries))
