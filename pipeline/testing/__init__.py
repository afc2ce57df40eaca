"""The contract that every source and stage keeps, as a check that you can run on your own."""

from shardline.testing.contract import CHECKS, check
from shardline.testing.subject import BrokenPromise

__all__ = ["CHECKS", "BrokenPromise", "check"]
