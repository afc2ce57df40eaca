"""Catalogs of data that is not tar: lines of text, JSON Lines, tables and records.

Each opener lists and inspects its files; samples are read only when a part is asked for.

A key is an integer, the same wherever the data is stored: the file's number times 10**13, plus the
sample's byte offset (after decompression) or row number in that file.
"""

from shardline.sources.formats.lines import open_jsonl, open_lines
from shardline.sources.formats.records import open_msgpack, open_records
from shardline.sources.formats.tables import open_parquet

__all__ = ["open_jsonl", "open_lines", "open_msgpack", "open_parquet", "open_records"]
