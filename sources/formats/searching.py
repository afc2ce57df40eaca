"""List what a user names, where a format has its own rule for the files that a folder gives."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import NamedTuple

from shardline.sources.errors import NotFoundError
from shardline.sources.storage import Storage, Urls
from shardline.sources.storage.urls import join


class Named(NamedTuple):
    """One of the URLs that a user gave.

    Attributes:
        files: What `Storage.expand` makes of it.
        names: If it is a folder, all that it holds.
        missing: What to raise if it is a folder that gives no files.
    """

    url: str
    files: list[str]
    names: set[str]
    missing: NotFoundError


def each_named(storage: Storage, urls: Urls, suffixes: tuple[str, ...]) -> Iterator[Named]:
    """Expand the URLs one by one."""
    for item in urls if isinstance(urls, list | tuple) and urls else [urls]:
        listings: dict[str, set[str]] = {}
        url = os.fspath(item) if isinstance(item, str | os.PathLike) else ""
        try:
            files, missing = storage.expand(item, suffixes, listings), NotFoundError("")
        except NotFoundError as error:
            if not listings.get(join(url, "")):
                raise
            files, missing = [], error
        yield Named(url, files, listings.get(join(url, ""), set()), missing)
