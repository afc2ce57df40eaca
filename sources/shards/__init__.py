"""Datasets of tar shards: their indexes, their counts, their catalog and their writer."""

from shardline.sources.shards.folders import SUFFIXES
from shardline.sources.shards.indexing import build_index, index_shard
from shardline.sources.shards.manifest import update_manifest
from shardline.sources.shards.opening import list_shards, open_shards
from shardline.sources.shards.random_access import RandomAccess
from shardline.sources.shards.shard_file import write_shard
from shardline.sources.shards.sidecar import Entry
from shardline.sources.shards.writer import ShardWriter, shard_url

__all__ = [
    "SUFFIXES",
    "Entry",
    "RandomAccess",
    "ShardWriter",
    "build_index",
    "index_shard",
    "list_shards",
    "open_shards",
    "shard_url",
    "update_manifest",
    "write_shard",
]
