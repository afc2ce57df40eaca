"""Read tar shards as samples."""

from shardline.sources.tar.layouts import Layout, Members, layout
from shardline.sources.tar.options import TarOptions, split_name
from shardline.sources.tar.samples import END, members, scan

__all__ = ["END", "Layout", "Members", "TarOptions", "layout", "members", "scan", "split_name"]
