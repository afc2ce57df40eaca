"""Folders of tables, and the columns that Hive's folder names such as `year=2024` stand for."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any
from urllib.parse import unquote

from shardline.sources.errors import ShardlineWarning, UsageError
from shardline.sources.extras import require
from shardline.sources.formats.searching import Named, each_named
from shardline.sources.shards.background import concurrently
from shardline.sources.storage import Storage, Urls
from shardline.sources.storage.patterns import natural
from shardline.sources.storage.urls import WEB, join, local_path, redact, scheme, split_query

_NULL = "__HIVE_DEFAULT_PARTITION__"
_LOGS = {"_delta_log": "a Delta Lake", ".hoodie": "a Hudi"}


class Located(str):
    """A file's URL that remembers its partition, so that a list of them opens as the folder did.

    Attributes:
        values: Those of the `name=value` folders that it is in, as text.
        is_searched: Whether it was found below a folder, and not by a pattern.
    """

    values: dict[str, str | None]
    is_searched: bool


def _located(url: str, folders: Sequence[str], is_searched: bool) -> Located:
    located, pairs = Located(url), (folder.partition("=") for folder in folders)
    located.values = {unquote(name): None if text == _NULL else unquote(text) for name, _, text in pairs if name and _}
    located.is_searched = is_searched
    return located


def _folders_above(url: str) -> list[str]:
    """The unbroken row of `name=value` folders that ends with the file's own."""
    folders = split_query(url)[0].split("/")[:-1]
    folders = list(map(unquote, folders)) if scheme(url) in WEB else folders
    return list(takewhile(lambda folder: "=" in folder, reversed(folders)))[::-1]


def find_tables(storage: Storage, urls: Urls, suffixes: tuple[str, ...], partitions: bool | None) -> list[Located]:
    """The files that `urls` names. `partitions` is as `sl.parquet` takes it."""
    if isinstance(urls, list | tuple) and urls and all(isinstance(url, Located) for url in urls):
        return list(urls)
    found = []
    for named in each_named(storage, urls, suffixes):
        if not named.files:
            if not (below := sorted(_search(storage, named.url, suffixes), key=lambda path: natural("/".join(path)))):
                raise named.missing
            for path in below:
                above = _folders_above(join(named.url, "file")) if partitions else []
                folders = [] if partitions is False else [*above, *path[:-1]]
                found.append(_located(join(named.url, "/".join(path)), folders, True))
            continue
        _warn_of_the_rest(named)
        found += [_located(url, _folders_above(url) if partitions else [], False) for url in named.files]
    return found


def _versioned(folder: str, kind: str) -> str:
    return (
        f"{redact(folder)} is {kind} table, whose files include those of its old versions, so rows would repeat and "
        "deleted ones come back. Pass the list of files that its own library gives, with partitions=True."
    )


def _warn_of_the_rest(named: Named) -> None:
    """A folder that has tables itself gives only those."""
    for log in named.names & _LOGS.keys():
        warnings.warn(_versioned(named.url, _LOGS[log]), ShardlineWarning, stacklevel=2)
    if left := [name for name in named.names if "=" in name and "." not in name.rpartition("=")[2]]:
        message = f"{redact(named.url)} has tables itself, so {min(left)} is not read. "
        message += "For all, end the URL with /**/* and pass partitions=True."
        warnings.warn(message, ShardlineWarning, stacklevel=2)


def _search(storage: Storage, root: str, suffixes: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """The paths of the tables below a folder. Writers keep their own and unfinished files under "." and "_"."""
    level: list[tuple[str, ...]] = [()]
    seen: dict[str, str] = {}
    while level:
        paths, level = level, []
        urls = [join(root, "/".join(path)) for path in paths]
        listings = map(storage.entries, urls) if storage.is_local(root) else concurrently(storage.entries, urls)
        for path, url, entries in zip(paths, urls, listings):
            if storage.is_local(url) and (other := seen.setdefault(os.path.realpath(local_path(url)), url)) != url:
                raise UsageError(f"{other} and {url} are one folder, so its rows would come twice. Remove the link.")
            for name, is_folder, *_ in entries:
                if name in _LOGS:
                    raise UsageError(_versioned(url, _LOGS[name]))
                if name.endswith(".metadata.json") and path[-1:] == ("metadata",):
                    raise UsageError(_versioned(join(root, "/".join(path[:-1])), "an Iceberg"))
                if name.startswith(".") or (name.startswith("_") and not (is_folder and "=" in name)):
                    continue
                if is_folder:
                    level.append((*path, name))
                elif name.lower().endswith(suffixes):
                    yield (*path, name)


def partition_columns(urls: Sequence[Located]) -> dict[str, Any]:
    """Each partition column as an array with a value for each file: int32 if all fit, as in pyarrow, or else text."""
    pyarrow, columns = require("pyarrow", "parquet"), {}
    for name in dict.fromkeys(name for url in urls for name in url.values):
        texts = pyarrow.array([url.values.get(name) for url in urls], pyarrow.string())
        try:
            columns[name] = texts.cast(pyarrow.int32())
        except pyarrow.ArrowInvalid:
            columns[name] = texts
    return columns
