"""Tables beside shards: of the photos, and of very many short documents."""

from __future__ import annotations

import os
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.data.dataset import Dataset, small_fields

Cached = Callable[[str, Callable[[Path], object]], Path]
PER_SHARD, LONGEST = 10_000, 4096
_DISTINCT_SHARDS = 8


def _write(path: Path, rows: list[dict[str, Any]]) -> None:
    """As Parquet, in another order than the samples'."""
    import pyarrow as pa
    from pyarrow import parquet

    parquet.write_table(pa.Table.from_pylist(random.Random(0).sample(rows, len(rows))), path)


def photo_row(number: int) -> dict[str, Any]:
    """The scores are spread evenly over [0, 1), in no order."""
    metadata, caption = small_fields(number)
    score = random.Random(number).random()
    return {"key": f"{number:08}", "score": score, "width": metadata["width"], "caption": caption}


def of_photos(cached: Cached, photos: Dataset) -> str:
    """The pattern of a table for each shard, with the columns of `photo_row`."""

    def write(folder: Path) -> None:
        each = photos.count // photos.shards
        for shard, path in enumerate(photos.paths):
            _write(folder / f"{path.stem}.parquet", list(map(photo_row, range(shard * each, (shard + 1) * each))))

    return photos.pattern_at(str(cached(f"tables-of-{photos.folder.name}", write))).removesuffix("tar") + "parquet"


def _write_distinct(folder: Path) -> None:
    import numpy as np

    import shardline as sl

    rng = np.random.default_rng(0)
    with sl.ShardWriter(f"{folder}/%d.tar", max_count=PER_SHARD) as writer:
        for shard in range(_DISTINCT_SHARDS):
            lengths = rng.lognormal(5.7, 0.9, PER_SHARD).clip(8, LONGEST).astype(int).tolist()
            rows = [
                {"key": f"{shard * PER_SHARD + row:09}", "score": rng.random(), "tokens": length}
                for row, length in enumerate(lengths)
            ]
            for row in rows:
                writer.write({"__key__": row["key"], "txt": "x" * row["tokens"]})
            _write(folder / f"{shard}.parquet", rows)
    sl.build_index(writer.urls, overwrite=True)


def documents(cached: Cached, shards: int) -> Path:
    """A folder of so many indexed shards, each with a table of `score` and `tokens`, the length of its `txt`.

    The files are hard links to a few distinct ones, so they take no room. They are aligned here, once.
    """
    distinct = cached(f"documents-{_DISTINCT_SHARDS}x{PER_SHARD}", _write_distinct)

    def link(folder: Path) -> None:
        from shardline.sources.shards import manifest, sidecar

        names = [f"{number}.tar" for number in range(_DISTINCT_SHARDS)]
        headers = [(distinct / (name + sidecar.SUFFIX)).read_bytes()[: sidecar.HEADER_BYTES] for name in names]
        entries = []
        for shard in range(shards):
            number, stem = shard % _DISTINCT_SHARDS, f"shard-{shard:05}"
            for suffix in (".tar", ".tar" + sidecar.SUFFIX, ".parquet"):
                os.link(distinct / f"{number}{suffix}", folder / (stem + suffix))
            entries.append(sidecar.parse_header(headers[number], f"{stem}.tar", stem))
        (folder / manifest.NAME).write_bytes(manifest.encode(entries))
        len(joined_documents(folder, shards))

    return cached(f"documents-linked-{shards}", link)


def joined_documents(folder: Path, shards: int, **options: Any) -> Any:
    """The pipeline of `documents`, with their stored alignment. The options are those of `sl.shards`."""
    import shardline as sl

    stems = f"{folder}/shard-{{00000..{shards - 1:05}}}"
    source = sl.shards(f"{stems}.tar", seed=0, **options)
    return source.join(f"{stems}.parquet", on="key", columns=["score", "tokens"], stored=f"{folder}/alignment")
