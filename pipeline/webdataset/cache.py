"""Read shards through shardline's cache."""

from __future__ import annotations

import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from shardline.sources.storage import Cache
from shardline.webdataset.currying import pipelinefilter
from shardline.webdataset.filters import _map
from shardline.webdataset.gopen import gopen, open_cached
from shardline.webdataset.handlers import Handler, reraise_exception
from shardline.webdataset.reading import ShardReader, url_of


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
    return ShardReader(handler, select_files, rename_files, _cache(cache_dir, cache_size, always)).samples(src)


cached_tarfile_to_samples = maybe_cached_tarfile_to_samples = pipelinefilter(cached_tarfile_samples)


def _cache(cache_dir: Any, cache_size: float, local: bool = False) -> Cache:
    size = int(cache_size if cache_size > 0 else float(os.environ.get("WDS_CACHE_SIZE", 1e18)))
    return Cache(cache_dir or os.environ.get("WDS_CACHE", "./_cache"), size, local=local)


class StreamingOpen:
    """A stage that gives `{"url", "stream"}` for each URL or `{"url": ...}`."""

    def __init__(self, verbose: bool = False, handler: Handler = reraise_exception) -> None:
        self.handler = handler

    def _open(self, url: str) -> Any:
        return gopen(url)

    def __call__(self, urls: Iterable[Any]) -> Iterator[dict[str, Any]]:
        names = (url if isinstance(url, str) else url_of(url) for url in urls)
        return _map(names, lambda url: {"url": url, "stream": self._open(url)}, self.handler)


class FileCache(StreamingOpen):
    """`StreamingOpen` through the cache. Keywords that name or check the cache's files have no effect."""

    def __init__(
        self, cache_dir: Any = None, *, handler: Handler = reraise_exception, cache_size: float = -1, **kw: Any
    ) -> None:
        self.handler, self._cache = handler, _cache(cache_dir, cache_size)

    def _open(self, url: str) -> Any:
        return open_cached(url, self._cache)


def lru_cleanup(
    cache_dir: Any, cache_size: float, keyfn: Callable[[str], Any] = os.path.getctime, verbose: bool = False
) -> None:
    """Delete a folder's files, lowest `keyfn` first, until they fit. Shardline's cache in it is left to itself."""
    files = []
    for folder, folders, names in os.walk(cache_dir):
        folders[:] = [name for name in folders if not name.startswith("shardline-cache-")]
        for path in (os.path.join(folder, name) for name in names):
            with suppress(FileNotFoundError):  # another process is cleaning too
                files.append((keyfn(path), path, os.path.getsize(path)))
    excess = sum(size for _, _, size in files) - cache_size
    for _, path, size in sorted(files):
        if excess <= 0:
            return
        if verbose:
            print(f"# deleting {path}", file=sys.stderr)
        Path(path).unlink(missing_ok=True)
        excess -= size


class LRUCleanup:
    """Calls `lru_cleanup` when asked, at most once in `interval` seconds. No reader asks."""

    def __init__(
        self,
        cache_dir: Any = None,
        cache_size: float = 1e12,
        keyfn: Callable[[str], Any] = os.path.getctime,
        verbose: bool = False,
        interval: float | None = 30,
    ) -> None:
        self.cache_dir, self.cache_size, self.keyfn = cache_dir, cache_size, keyfn
        self.verbose, self.interval, self.last_run = verbose, interval, 0.0

    def set_cache_dir(self, cache_dir: Any) -> None:
        self.cache_dir = cache_dir

    def cleanup(self) -> None:
        if time.time() - self.last_run >= (self.interval or 0):
            lru_cleanup(self.cache_dir, self.cache_size, self.keyfn, self.verbose)
            self.last_run = time.time()
