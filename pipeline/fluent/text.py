"""The fluent methods for text."""

from shardline.fluent.chain import Chain


class TextMethods(Chain):
    """Part of `Pipeline`."""
