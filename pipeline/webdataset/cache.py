"""Read shards through shardline's cache, and fetch whole files for programs that need a path."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlparse

from shardline.sources.errors import DataError
from shardline.sources.storage import Cache, Storage, redact
from shardline.sources.storage.urls import local_path, scheme
from shardline.webdataset.currying import pipelinefilter
from shardline.webdataset.errors import also
from shardline.webdataset.filters import _map
from shardline.webdataset.gopen import gopen, open_cached, storage_url
from shardline.webdataset.handlers import Handler, reraise_exception
from shardline.webdataset.reading import ShardReader, url_of

default_cache_dir = os.environ.get("WDS_CACHE", "./_cache")
default_cache_size = float(os.environ.get("WDS_CACHE_SIZE") or 1e18)
verbose_cache = int(os.environ.get("WDS_VERBOSE_CACHE", "0") not in ("", "0"))

_NAMED_BY_PATH = ("", "file", "http", "https", "ftp", "ftps", "gs", "s3", "ais")


def islocal(url: str) -> bool:
    """Whether this is a path, or a `file:` URL."""
    return urlparse(url).scheme in ("", "file")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:16]


def url_to_cache_name(url: str, ndir: int = 0) -> str:
    """The file's name with the `ndir` folders above it; for a command or another scheme, the end of the quoted URL.

    What may be a credential is left out. Two URLs can have one name, so shardline's cache does not use it.
    """
    shown = redact(url)
    if (parts := urlparse(shown)).scheme in _NAMED_BY_PATH:
        return "/".join(parts.path.lstrip("/").split("/")[-1 - ndir :])
    if shown != url:  # what was left out may be all that tells two shards apart
        shown = f"{shown.replace('***', '')}-{_digest(url)}"
    return quote(shown, safe="_+{}*,-")[-128:]


def magic_filetype(fname: str) -> str:
    """The name, and whether the file's first bytes are those of gzip, of a tar, or of neither."""
    with open(fname, "rb") as file:
        head = file.read(262)
    if head.startswith(b"\x1f\x8b"):
        return f"{fname}: gzip compressed data"
    return f"{fname}: POSIX tar archive" if head[257:] == b"ustar" else f"{fname}: data"


def get_filetype(fname: str) -> str:
    """What the `file` program says of a file, or `magic_filetype` on a machine without it."""
    guess = magic_filetype(fname)  # raises if the file cannot be read, which the program does not
    return subprocess.check_output(["file", "--", fname], text=True) if shutil.which("file") else guess


def check_tar_format(fname: str) -> bool:
    """Whether a file starts as a tar or as gzip does."""
    return not magic_filetype(fname).endswith(": data")


def download(url: str, dest: str, chunk_size: int = 1 << 20, verbose: bool = False) -> None:
    """Copy what `gopen` reads to a file, which appears whole or not at all."""
    with Storage() as storage, storage.create(os.path.abspath(dest), overwrite=True) as file, gopen(url) as stream:
        shutil.copyfileobj(stream, file, chunk_size)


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
    size = int(cache_size if cache_size > 0 else float(os.environ.get("WDS_CACHE_SIZE", default_cache_size)))
    return Cache(cache_dir or os.environ.get("WDS_CACHE", default_cache_dir), size, local=local)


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
    """`StreamingOpen` through the cache. The keywords after `cache_size` are for `get_file` alone."""

    def __init__(
        self,
        cache_dir: Any = None,
        *,
        handler: Handler = reraise_exception,
        cache_size: float = -1,
        url_to_name: Callable[[str], str] = url_to_cache_name,
        validator: Callable[[str], bool] | None = check_tar_format,
        verbose: bool = False,
        cache_cleanup_interval: float | None = 30,
        **kw: Any,
    ) -> None:
        self.cache_dir = cache_dir or os.environ.get("WDS_CACHE", default_cache_dir)
        self.handler, self._cache = handler, _cache(cache_dir, cache_size)
        self.url_to_name, self.validator, self.verbose = url_to_name, validator, verbose
        self._files = os.path.join(os.path.expanduser(self.cache_dir), "shardline-files")
        cleaner = LRUCleanup(self._files, cache_size, verbose=verbose, interval=cache_cleanup_interval)
        self.cleaner = cleaner if cache_size > 0 else None

    def _open(self, url: str) -> Any:
        return open_cached(url, self._cache)

    def get_file(self, url: str) -> str:
        """The path of a local file, or of a whole copy of a remote one.

        Each URL and version has a folder of its own. What has no version, such as a command's output, is fetched anew.
        """
        place, size, version = storage_url(url), None, None
        if place is not None and scheme(place) == "file":
            return local_path(place)
        if place is not None:
            with Storage() as storage:
                stat = storage.stat(place)
            size, version = stat.size, stat.version
        name = os.path.basename(self.url_to_name(redact(url)))
        path = os.path.join(self._files, _digest(f"{place or url} {size} {version}"), name or "file")
        if (size is None and version is None) or not os.path.isfile(path):
            self._fetch(url, path)
        return path

    def _fetch(self, url: str, path: str) -> None:
        if self.cleaner:
            self.cleaner.cleanup()
        if self.verbose:
            print(f"# downloading {redact(url)} to {path}", file=sys.stderr)
        download(url, path)
        if self.validator and not self.validator(path):
            os.remove(path)
            message = f"{redact(url)} is not a tar, says the cache's validator. Check the URL, or pass validator=None."
            raise also(DataError(message), ValueError)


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
