"""Read the shards that an iterator names with shardline's scanner, a little ahead of the program."""

from __future__ import annotations

import io
import os
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

from shardline.sources import tar
from shardline.sources.catalog import Reading
from shardline.sources.errors import DataError, ShardlineWarning, UsageError
from shardline.sources.storage import ByteStream, Cache, Storage, redact
from shardline.sources.storage.commits import Commits
from shardline.webdataset.errors import also, shard_error
from shardline.webdataset.gopen import announce, gopen, storage_url
from shardline.webdataset.handlers import Handler, goes_on

_MOST_AHEAD = 16


class Foreseeable:
    """Items that may be taken early: making them touches nothing that the program can see."""

    def __init__(self, items: Iterable[Any]) -> None:
        self._items = iter(items)

    def __iter__(self) -> Iterator[Any]:
        return self._items

    def __next__(self) -> Any:
        return next(self._items)


class _FileStream(ByteStream):
    def __init__(self, file: Any) -> None:
        self._file = file

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def skip(self, n: int) -> None:
        while n and (data := self._file.read(min(n, 1 << 20))):
            n -= len(data)


# WebDataset's stages are plain functions, so a branch on the Hub is held to one commit for the whole process.
_COMMITS = Commits()


class FileStorage(Storage):
    """Shows the scanner a file that the program has opened, whatever URL it asks for."""

    def __init__(self, file: Any) -> None:
        super().__init__()
        self._file = file

    def open(self, url: str, start: int = 0, stop: int | None = None, *, needs_ranges: bool = False) -> ByteStream:
        return _FileStream(self._file)

    def seekable(self, url: str) -> bool:
        return False


def url_of(shard: Any) -> Any:
    """The URL in an item of a shard list."""
    if not isinstance(shard, dict) or "url" not in shard:
        raise UsageError(f'A shard list gives dicts such as {{"url": ...}}, not a {type(shard).__name__}.')
    return shard["url"]


def name_rule(select_files: Any, rename_files: Any, split: Any, name: str) -> Any:
    """`split` of a member's name after `rename_files`, or None if `select_files` refuses it."""
    name = rename_files(name) if rename_files else name
    return split(name) if select_files is None or select_files(name) else None


def _options(key: Any = None) -> tar.TarOptions:
    return tar.TarOptions(key=key, end_marker=os.environ.get("WDS_END_MARKER") != "0")


def members(file: Any, url: str) -> Iterator[tuple[str, bytes]]:
    """The names and contents in an open tar."""
    path = getattr(file, "name", None)
    if type(file) is io.BufferedReader and isinstance(path, str) and file.seekable() and not file.tell():
        storage, url = Storage(), path
    else:
        storage = FileStorage(file)
    with storage:
        try:
            yield from tar.members(storage, url, _options())
        except DataError as error:
            raise shard_error(error, local=not isinstance(storage, FileStorage)) from error.__cause__


class ShardReader:
    """One pass over the samples of some shards."""

    def __init__(self, handler: Handler, select_files: Any, rename_files: Any, cache: Cache | None = None) -> None:
        rule = partial(name_rule, select_files, rename_files, tar.split_name)
        self._options = _options(rule if select_files or rename_files else None)
        self._handler, self._storage = handler, Storage(cache=cache, commits=_COMMITS)
        self._ahead: deque[tuple[str, Reading | None]] = deque()

    def samples(self, src: Iterable[Any]) -> Iterator[dict[str, Any]]:
        shards = iter(src)
        with self._storage:
            while self._ahead or self._request(shards):
                while isinstance(src, Foreseeable) and self._wants_more() and self._request(shards):
                    pass
                url, reading = self._ahead.popleft()
                for values in self._runs(url, reading):
                    if not isinstance(values, Exception):
                        yield from values
                    elif not goes_on(self._handler, self._explained(values, url)):
                        return

    def _explained(self, error: Exception, url: str) -> Exception:
        place = storage_url(url)
        local = place is not None and self._storage.is_local(place)
        error = shard_error(error, local)
        if self._storage.cache and not local and isinstance(error, DataError) and not isinstance(error, OSError):
            return also(error, ValueError)  # what WebDataset's cache raises for a download that is no tar
        return error

    def _wants_more(self) -> bool:
        return self._ahead[-1][1] is not None and len(self._ahead) < _MOST_AHEAD and self._storage.has_room()

    def _request(self, shards: Iterator[Any]) -> bool:
        """Take the next shard, if any. A download starts at once; commands and files wait for their turn."""
        for shard in shards:
            place = storage_url(url := url_of(shard))
            if place is not None and self._storage.seekable(place) and not self._storage.is_local(place):
                self._ahead.append((url, tar.scan(self._storage, place, self._options)))
            else:
                self._ahead.append((url, None))
            return True
        return False

    def _open(self, url: str) -> Reading:
        place = storage_url(url)
        if self._storage.cache and (place is None or not self._storage.seekable(place)):
            message = (
                "The cache does not keep what a command or a function of your own reads, since it cannot tell when "
                "that changes. Name the shards by their URLs, such as s3://..., to have them cached."
            )
            warnings.warn(message, ShardlineWarning, stacklevel=1)
        if place is not None:
            return tar.scan(self._storage, place, self._options)
        file = gopen(url)
        reading = tar.scan(FileStorage(file), url, self._options)
        return Reading(iter(reading), reading.close, file.close)

    def _runs(self, url: str, reading: Reading | None) -> Iterator[list[Any] | Exception]:
        """Lists of samples, with each error in its place among them."""
        place = storage_url(url)
        if place is not None:
            announce(url)
        relabel = redact(place or url) != url
        try:
            with closing(reading or self._open(url)) as runs:
                for run in runs:
                    for sample in run.values if relabel else ():
                        if isinstance(sample, dict):
                            sample["__url__"] = url
                    if run.damaged:
                        yield from (value if isinstance(value, DataError) else [value] for value in run.values)
                    else:
                        yield run.values
        except Exception as error:
            yield error
