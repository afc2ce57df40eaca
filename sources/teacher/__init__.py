"""Stores of a teacher's outputs: ours, which we write and read, and TinyViT's, which we read."""

from shardline.sources.teacher.layout import Facts
from shardline.sources.teacher.recording import Recording
from shardline.sources.teacher.store import Records, Store
from shardline.sources.teacher.tinyvit import TinyViTStore

__all__ = ["Facts", "Recording", "Records", "Store", "TinyViTStore"]
