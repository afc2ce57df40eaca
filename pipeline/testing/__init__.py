"""The contract that every source and stage keeps, as a check that you can run on your own."""

from shardline.testing.contract import check
from shardline.testing.subject import BrokenPromise

__all__ = ["BrokenPromise", "check"]
