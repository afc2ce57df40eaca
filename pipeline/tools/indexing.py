"""Index shards, or files of text or records, on all cores, or on Ray."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from shardline import formats
from shardline.sources.errors import UsageError
from shardline.sources.formats.offset_indexing import index_files
from shardline.sources.shards import build_index
from shardline.sources.storage import Storage, Urls
from shardline.sources.tar.options import KeyRule
from shardline.tools.detecting import format_of, options_for
from shardline.tools.jobs.progress import Report
from shardline.tools.jobs.runner import Runner


@dataclass(frozen=True)
class Indexed:
    """How many shards or files now have an index, their samples, and their bytes as stored.

    All are 0 for a `format` that needs no index. That is None for tar shards.
    """

    shards: int
    samples: int
    size: int
    format: str | None = None


def index(
    urls: Urls,
    *,
    format: str | None = None,
    format_options: Mapping[str, Any] | None = None,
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

    Text, JSON Lines, CSV, records and TFRecord are counted and indexed too. Other formats count their own samples.

    Args:
        format: The name of the source that reads the files, such as "jsonl". By default it is told from them.
        format_options: That source's options. An index holds only for those that decide where the samples lie,
            such as `keep_blank`, `prefix` or `separator`.

    Examples:
        >>> sl.tools.index("data").samples
        256
    """
    urls = list(urls) if isinstance(urls, Iterator) else urls
    with Runner(workers, ray, progress) as runner, closing(Storage(storage_options)) as storage:

        def run(function: Callable[[Any], Any], tasks: list[Any]) -> list[Any]:
            return runner.map(function, tasks, "Indexing")

        if name := format_of(storage, urls, format):
            if "index" not in inspect.signature(formats.named(name)).parameters:
                return Indexed(0, 0, 0, name)
            if checksums or key or not end_marker:
                raise UsageError(f"checksums, key and end_marker are for tar shards, not for the format {name!r}.")
            if name == "tfrecords" and not format_options:  # Where records lie does not depend on what they hold.
                format_options = {"raw": True}
            kind = formats.named(name)(**options_for(storage, urls, name, format_options))
            files = index_files(storage, urls, kind, out=out, overwrite=overwrite, run=run)
            return Indexed(len(files), sum(file.samples for file in files), sum(file.size for file in files), name)
        if format_options:
            raise UsageError("Tar shards take no --option (format_options=). For other files, pass --format NAME.")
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
