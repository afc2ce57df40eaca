"""Pair each shard with the table file that has its name."""

from __future__ import annotations

import os
from collections.abc import Sequence

from shardline.sources import compression
from shardline.sources.shards.folders import SUFFIXES
from shardline.sources.storage import basename, redact
from shardline.sources.storage.urls import split_query


def stem(name: str) -> str:
    """A file's name without its compression and its extension."""
    rest, suffix = os.path.splitext(name)
    is_second = suffix.lower() in compression.SUFFIXES and suffix.lower() not in SUFFIXES
    return os.path.splitext(rest)[0] if is_second else rest


def tail(url: str, depth: int) -> str:
    """The last `depth` names in the path of `url`, which stay the same when a dataset is moved."""
    if depth == 1:
        return basename(url)
    return "/".join([*split_query(redact(url))[0].split("/")[-depth:-1], basename(url)])


def telling_depth(urls: Sequence[str]) -> int:
    """How many names at the end of their paths tell these files apart, as far as paths can."""
    distinct = set(urls)
    depths = range(1, max(url.count("/") for url in distinct) + 2)
    return next((depth for depth in depths if len({tail(url, depth) for url in distinct}) == len(distinct)), 1)


def pair(shards: Sequence[str], tables: Sequence[str]) -> list[int]:
    """For each shard, the number of the table with its stem, or -1. Where stems repeat, folders must agree too."""
    for depth in range(1, max(url.count("/") for url in tables) + 2):
        numbers = {stem(tail(url, depth)): number for number, url in enumerate(tables)}
        stems = {url: stem(tail(url, depth)) for url in shards}
        if len(numbers) == len(tables) and len(set(stems.values())) == len(stems):
            return [numbers.get(stems[url], -1) for url in shards]
    return [-1] * len(shards)
