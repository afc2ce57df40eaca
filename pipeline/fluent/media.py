"""The fluent methods for media."""

from shardline.fluent.chain import Chain


class MediaMethods(Chain):
    """Part of `Pipeline`."""
