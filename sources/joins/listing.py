"""Find the files that a join's table stands for."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from shardline.sources import shards
from shardline.sources.errors import NotFoundError, ReadError, UsageError
from shardline.sources.formats import tables
from shardline.sources.formats.files import with_compressed
from shardline.sources.shards.folders import group
from shardline.sources.storage import Storage, Urls, basename, redact

_TABLES = tables.SUFFIXES + with_compressed(".jsonl", ".ndjson", ".csv", ".tsv")
_JSON = with_compressed(".json")  # NeMo's manifests, but more often some tool's notes


class Listing(NamedTuple):
    """A table's files, with their credentials, and a name for all of them in messages."""

    urls: list[str]
    name: str
    are_shards: bool


def list_table(storage: Storage, table: Urls, own_urls: Sequence[str]) -> Listing:
    """List `table`. The samples come from `own_urls`, which a folder or a glob does not give."""
    listings: dict[str, set[str]] = {}
    try:
        urls = storage.expand(table, _TABLES + shards.SUFFIXES + _JSON, listings)
    except (ReadError, UsageError) as error:
        urls = []
        with suppress(ReadError, UsageError):  # A web folder that cannot be listed may have a manifest of shards.
            urls = shards.list_shards(storage, table)
        if not urls and isinstance(error, NotFoundError) and " holds no file " in str(error):
            raise _no_table(next(iter(listings))) from None
        if not urls:
            raise
    passed_over: set[int] = set()
    own = {_place(folder.url): set(folder.names) for folder in group(own_urls)} if listings else {}
    for folder in group(urls):
        if folder.url in listings:
            taken = _choose(folder.names, own.get(_place(folder.url), set()))
            passed_over.update(part for part, name in zip(folder.parts, folder.names) if name not in taken)
    if len(passed_over) == len(urls):
        raise _no_table(next(iter(listings)))
    urls = [url for number, url in enumerate(urls) if number not in passed_over]
    if "-" in urls:
        raise UsageError("A table cannot come from standard input, which is read only once. Save it as a file.")
    more = f" and {len(urls) - 1:,} more" if len(urls) > 1 else ""
    name = redact(table) if isinstance(table, str | os.PathLike) else redact(urls[0]) + more
    are_shards = {basename(url).lower().endswith(shards.SUFFIXES) for url in urls}
    if len(are_shards) > 1:
        raise UsageError(f"{name} names both tar shards and other files. Join each kind by itself.")
    return Listing(urls, name, are_shards.pop())


def _place(folder: str) -> str:
    return folder if "://" in folder else os.path.realpath(folder)


def _choose(names: list[str], own: set[str]) -> set[str]:
    """Of the files that a listing gave: the tables, or else other shards, or else JSON, or else any."""
    names = [name for name in names if not name.endswith("_stats.json")]  # img2dataset's
    names = [name for name in names if name not in own]
    kinds = ({name for name in names if name.lower().endswith(ends)} for ends in (_TABLES, shards.SUFFIXES, _JSON))
    return next(filter(None, kinds), set(names))


def _no_table(folder: str) -> NotFoundError:
    return NotFoundError(
        f"{redact(folder)} holds no table (.parquet, .arrow, .jsonl, .csv, .tsv) and no other shards. "
        "Name the files. Subfolders are searched only if the URL ends with /**/*."
    )
