"""Shuffling within a window."""

from __future__ import annotations

from dataclasses import dataclass

from shardline.sources.hashing import Numbers, permutation
from shardline.stages.base.arguments import check_count
from shardline.stages.base.stage import Reordering


@dataclass(frozen=True, eq=False, repr=False)
class Shuffle(Reordering):
    """Permute each `size` items of a lane. See `Pipeline.shuffle`."""

    size: int

    def __post_init__(self) -> None:
        check_count("The shuffle size", self.size)
        object.__setattr__(self, "window", self.size)

    def signature(self) -> str:
        return f"Shuffle({self.size})"

    def origins(self, count: int, seed: int) -> Numbers:
        return permutation(count, seed)
