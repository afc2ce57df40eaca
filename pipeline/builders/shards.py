"""Pipelines over tar shards."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping
from typing import Any

from shardline.pipeline import Pipeline
from shardline.sources.limits import Limits
from shardline.sources.storage import Cache, Transport, Urls
from shardline.stages import ListShards, Mock, ReadTar, ResampleShards, SplitByRank
from shardline.stages.base.arguments import OnError
from shardline.stages.base.source import HANG_SECONDS


def shards(
    urls: Urls,
    *,
    seed: int = 0,
    rank: int | None = None,
    world_size: int | None = None,
    lanes: int | None = None,
    group: Any = None,
    nodes: int | bool = False,
    resample: bool = False,
    index: bool | str | os.PathLike[str] = True,
    counts: int | str | os.PathLike[str] | Collection[int] | Mapping[str, int] | None = None,
    block_bytes: int = 2_000_000,
    fields: Collection[str] | None = None,
    lazy: Collection[str] | None = None,
    key: Callable[[str], tuple[str, str] | None] | None = None,
    end_marker: bool = True,
    cache: Cache | str | os.PathLike[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    transport: Transport | None = None,
    on_error: OnError = "raise",
    limits: Limits | None = None,
    hang_seconds: float | None = HANG_SECONDS,
    elastic: bool = False,
) -> Pipeline:
    """The samples of WebDataset tar shards: dicts of `bytes`, with `__key__` and `__url__`.

    In an epoch, each sample reaches one rank once.

    Args:
        urls: A path or URL, a brace pattern, a glob, a folder, a "::"-joined list, or a list of those.
        seed: Fixes every order and random number. All ranks must pass the same.
        rank: With `world_size`, in place of those of torch.distributed or the launcher.
        lanes: Divide the epoch into this many lanes, so that every world size that divides it gets the
            same global batches. By default, one for each rank.
        group: The process group of the ranks that share the data, for tensor or pipeline parallelism.
        nodes: Keep each node on its own shards in every epoch, so that its cache holds them. True finds
            the number of nodes from the launcher.
        resample: Draw shards with replacement, for ever.
        index: True looks for an index or counts beside the shards, False does not, and a path or URL
            names the folder that has the index.
        counts: Samples per shard, where there is no index: one number, a list, a dict by name, or a file.
        block_bytes: The unit in which an indexed dataset is shuffled. Smaller mixes better, in more reads.
        fields: Read only these fields, and pass over the bytes of the others.
        lazy: Give these fields, by name or last extension, as an `sl.LazyFile`, of which a decoder reads only what
            it needs. The shards must be indexed and uncompressed.
        key: Splits a member's name into (key, field), or returns None to ignore the member.
        end_marker: False accepts shards that lack tar's end marker, and so shards cut between members.
        cache: A folder, or an `sl.Cache`, in which to keep remote bytes.
        storage_options: For fsspec.
        transport: Read-ahead, timeouts and credentials for remote reads.
        on_error: "raise", "warn", "skip", "replace" (by a repeat of a good sample, which keeps the count), or a
            function that gets each error and skips unless it raises or returns False. Also the default for every
            later stage.
        limits: Sizes past which input is refused.
        hang_seconds: Warn of a stage or a read that stands still for so long. None switches that off.
        elastic: With `lanes`: filter, pack and bucket within each lane, so that such a pipeline too has the same
            global batches on every world size that divides the lanes.

    >>> sample = next(iter(sl.shards("data/train-{0000..0003}.tar", fields=["cls", "txt"])))
    >>> sorted(sample)
    ['__key__', '__url__', 'cls', 'txt']
    """
    source = ListShards(
        urls,
        seed=seed,
        index=index,
        counts=counts,
        block_bytes=block_bytes,
        cache=cache,
        storage_options=storage_options,
        transport=transport,
        on_error=on_error,
        limits=limits or Limits(),
        hang_seconds=hang_seconds,
    )
    ranks = SplitByRank(True, rank, world_size, lanes, group, nodes, elastic)
    return Pipeline(source, *[ResampleShards()] * resample, ranks, ReadTar(fields, key, end_marker, lazy))


def mock(sample: Any, length: int, *, seed: int = 0) -> Pipeline:
    """`length` copies of `sample` on every rank, at no cost: what a model does with a perfect loader.

    >>> list(sl.mock({"cls": 1}, 2))
    [{'cls': 1}, {'cls': 1}]
    """
    return Pipeline(Mock(sample, length, seed=seed), SplitByRank(enabled=False))
