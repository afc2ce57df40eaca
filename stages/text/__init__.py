"""Stages for text: tokenizing and packing."""

from shardline.stages.text.pack import Pack
from shardline.stages.text.tokenize import Tokenize
from shardline.stages.text.varlen import Varlen
from shardline.stages.text.whole import PackWhole

__all__ = ["Pack", "PackWhole", "Tokenize", "Varlen"]
