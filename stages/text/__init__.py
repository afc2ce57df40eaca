"""Stages for text: tokenizing and packing."""

from shardline.stages.text.packing import Pack, PackWhole, Varlen
from shardline.stages.text.tokenize import Tokenize

__all__ = ["Pack", "PackWhole", "Tokenize", "Varlen"]
