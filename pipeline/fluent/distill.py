"""The fluent methods for distill."""

from shardline.fluent.chain import Chain


class DistillMethods(Chain):
    """Part of `Pipeline`."""
