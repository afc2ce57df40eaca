"""Find the caches that can keep nothing of what is read through them."""

from __future__ import annotations

import os
from collections.abc import Iterable

from shardline.sources.storage.storage import Storage
from shardline.sources.storage.urls import is_command

_LOCAL = "Local files are read where they lie; for a slow mount, pass cache=sl.Cache(folder, local=True)."
_COMMAND = "A command's output and standard input are never kept; name the files by their URLs, such as s3://..."


def unused_caches(sources: Iterable[tuple[Storage, Iterable[str]]]) -> list[str]:
    """A warning for each cache's folder that serves none of the URLs, over all the sources that name it."""
    reasons: dict[str, set[str]] = {}
    used = set()
    for storage, urls in sources:
        if storage.cache is None:
            continue
        folder = os.path.abspath(os.path.expanduser(storage.cache.directory))
        if storage.counters["cache_hits"] or storage.counters["cache_misses"]:  # such as for a remote index
            used.add(folder)
        for url in urls:
            if not (is_command(url) or storage.is_direct(url)):
                used.add(folder)
                break
            reasons.setdefault(folder, set()).add(_COMMAND if is_command(url) else _LOCAL)
    return [
        f"The cache {folder} caches nothing of this data. {' '.join(sorted(why))}"
        for folder, why in reasons.items()
        if folder not in used
    ]
