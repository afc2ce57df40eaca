"""Index shards on all cores, or on Ray."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from shardline.sources.shards import build_index
from shardline.sources.storage import Urls
from shardline.sources.tar.options import KeyRule
from shardline.tools.jobs.progress import Report
from shardline.tools.jobs.runner import Runner


@dataclass(frozen=True)
class Indexed:
    """How many shards now have an index, their samples, and their bytes as stored."""

    shards: int
    samples: int
    size: int


def index(
    urls: Urls,
    *,
    out: str | os.PathLike[str] | None = None,
    checksums: bool = False,
    overwrite: bool = False,
    key: KeyRule | None = None,
    end_marker: bool = True,
    storage_options: Mapping[str, Any] | None = None,
    workers: int | None = None,
    ray: bool = False,
    progress: Report | None = None,
) -> Indexed:
    """`sl.build_index` in parallel. The arguments that it lacks are those of `pack`.

    Examples:
        >>> sl.tools.index("data").samples
        256
    """
    with Runner(workers, ray, progress) as runner:

        def run(function: Callable[[Any], Any], tasks: list[Any]) -> list[Any]:
            return runner.map(function, tasks, "Indexing")

        entries = build_index(
            urls,
            out=out,
            checksums=checksums,
            overwrite=overwrite,
            key=key,
            end_marker=end_marker,
            storage_options=storage_options,
            run=run,
        )
    return Indexed(len(entries), sum(entry.samples for entry in entries), sum(entry.size for entry in entries))
