"""The raw program of webdataset.py beside this file, unchanged, with `import webdataset` giving the drop-in."""

from shardline.webdataset import install

install()

from benchmarks.contenders.webdataset import raw  # noqa: E402

__all__ = ["raw"]
