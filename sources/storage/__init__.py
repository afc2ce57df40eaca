"""Bytes by URL: local files, HTTP, S3, the Hugging Face Hub, any fsspec filesystem, and commands."""

from shardline.sources.storage.backends.base import Stat
from shardline.sources.storage.patterns import Urls
from shardline.sources.storage.pending import PendingFile
from shardline.sources.storage.settings import Cache, Transport
from shardline.sources.storage.storage import Storage
from shardline.sources.storage.streams import ByteStream
from shardline.sources.storage.urls import basename, join, redact, refuse_command, sibling, with_suffix

__all__ = [
    "ByteStream",
    "Cache",
    "PendingFile",
    "Stat",
    "Storage",
    "Transport",
    "Urls",
    "basename",
    "join",
    "redact",
    "refuse_command",
    "sibling",
    "with_suffix",
]
