"""Read shards through shardline's cache."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

from shardline.sources.storage import Cache
from shardline.webdataset.currying import pipelinefilter
from shardline.webdataset.handlers import Handler, reraise_exception
from shardline.webdataset.reading import ShardReader


def pipe_cleaner(spec: str) -> str:
    """The URL inside a `pipe:` command, or else the command. Other URLs are returned as they are."""
    if not spec.startswith("pipe:"):
        return spec
    command = spec.removeprefix("pipe:")
    return next((word for word in command.split(" ") if re.match(r"(https?|hdfs|gs|ais|s3):", word)), command)


def cached_tarfile_samples(
    src: Iterable[Any],
    handler: Handler = reraise_exception,
    cache_size: float = -1,
    cache_dir: Any = None,
    verbose: bool = False,
    url_to_name: Any = pipe_cleaner,
    always: bool = False,
    select_files: Any = None,
    rename_files: Any = None,
) -> Iterator[dict[str, Any]]:
    """`tarfile_samples` through a cache in `cache_dir`, `WDS_CACHE` or `./_cache`. `always` caches local files too.

    Entries are named by their whole URL, so `url_to_name` has no effect.
    """
    size = int(cache_size if cache_size > 0 else float(os.environ.get("WDS_CACHE_SIZE", 1e18)))
    cache = Cache(cache_dir or os.environ.get("WDS_CACHE", "./_cache"), size, local=always)
    return ShardReader(handler, select_files, rename_files, cache).samples(src)


cached_tarfile_to_samples = maybe_cached_tarfile_to_samples = pipelinefilter(cached_tarfile_samples)


class LRUCleanup:
    """Accepted so that programs run. It deletes nothing: the cache keeps itself within `cache_size`."""

    def __init__(self, cache_dir: Any = None, cache_size: float = 1e12, *args: Any, **kw: Any) -> None:
        self.cache_dir, self.cache_size = cache_dir, cache_size

    def set_cache_dir(self, cache_dir: Any) -> None:
        self.cache_dir = cache_dir

    def cleanup(self) -> None:
        """Leave the folder as it is."""


def lru_cleanup(cache_dir: Any, cache_size: float, *args: Any, **kw: Any) -> None:
    """Leave the folder as it is. See `LRUCleanup`."""
