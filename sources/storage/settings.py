"""What a user can set about fetching and caching."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from shardline.sources.errors import UsageError


@dataclass(frozen=True)
class Transport:
    """How remote bytes are fetched. Pass `transport=sl.Transport(...)` to a source.

    Attributes:
        read_ahead: Bytes held ahead of the consumer, over all open shards.
        connections: Requests in flight ahead of the consumer, at most.
        timeout: Seconds without a byte after which a request is made again.
        deadline: Seconds of retrying without progress after which a read fails.
        headers: Sent with every HTTP request, but not after a redirect to another host.
        refresh: Called with the URL after a 401 or 403. It returns a fresh URL, fresh headers, or
            `None` if it has renewed the credentials in another way. The request is then made once more.
        version_by: What, beside its size, shows that a file over HTTP was replaced: its "etag", its "date", or
            with "size" nothing. The last two are for replicas that give the same bytes different ETags. "size"
            is your promise that no file changes.
        lazy_connections: Requests of lazy files in flight, at most. They are small, and mostly wait, so the default
            is four times `connections`.
    """

    read_ahead: int = 64 << 20
    connections: int = 32
    timeout: float = 30.0
    deadline: float = 600.0
    headers: Mapping[str, str] | None = field(default=None, repr=False, hash=False)
    refresh: Callable[[str], str | Mapping[str, str] | None] | None = field(default=None, repr=False)
    version_by: Literal["etag", "date", "size"] = "etag"
    lazy_connections: int | None = None

    def __post_init__(self) -> None:
        for name in ("read_ahead", "connections"):
            _check_count(f"Transport({name}=...)", getattr(self, name))
        if self.lazy_connections is not None:
            _check_count("Transport(lazy_connections=...)", self.lazy_connections)
        if not (isinstance(self.timeout, int | float) and 0 < self.timeout < 1e9):
            raise UsageError(f"Transport(timeout=...) takes seconds above 0, not {self.timeout!r}.")
        if not (isinstance(self.deadline, int | float) and self.deadline >= 0):
            raise UsageError(f"Transport(deadline=...) takes seconds from 0 up, not {self.deadline!r}.")
        if self.refresh is not None and not callable(self.refresh):
            raise UsageError("Transport(refresh=...) takes a function of the URL.")
        if self.version_by not in ("etag", "date", "size"):
            raise UsageError(f'Transport(version_by=...) takes "etag", "date" or "size", not {self.version_by!r}.')


@dataclass(frozen=True)
class Cache:
    """A folder that keeps what was downloaded. `cache="folder"` is short for `cache=sl.Cache("folder")`.

    Attributes:
        directory: The folder. All processes of a machine may share it. Other files in it are left alone.
        max_bytes: The most that the cache holds.
        local: Also cache local paths, for data on a slow mount.
    """

    directory: str | os.PathLike[str]
    max_bytes: int = 100 << 30
    local: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.directory, str | os.PathLike) or "://" in os.fspath(self.directory):
            raise UsageError("A cache's directory is a path on this machine, such as cache='/scratch/cache'.")
        _check_count("Cache(max_bytes=...)", self.max_bytes)


def _check_count(what: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise UsageError(f"{what} takes a whole number above 0, not {value!r}.")
