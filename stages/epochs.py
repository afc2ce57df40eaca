"""Stages that set where an epoch ends: slicing, repeating, and a declared length."""

from __future__ import annotations

from dataclasses import dataclass

from shardline.stages.base.arguments import check_count
from shardline.stages.base.stage import PipelineStage


@dataclass(frozen=True, eq=False, repr=False)
class Slice(PipelineStage):
    """Keep items `start` up to `stop` of each rank, in steps. See `Pipeline.slice`."""

    start: int
    stop: int | None
    step: int = 1

    level = "rank"

    def __post_init__(self) -> None:
        check_count("The slice's start", self.start, 0)
        check_count("The slice's stop", 0 if self.stop is None else self.stop, 0)
        check_count("The slice's step", self.step)

    def signature(self) -> str:
        return repr(self)


@dataclass(frozen=True, eq=False, repr=False)
class Repeat(PipelineStage):
    """Go through the earlier stages `epochs` times, or for ever. See `Pipeline.repeat`."""

    epochs: int | None = None

    level = "lane"

    def __post_init__(self) -> None:
        check_count("epochs", 0 if self.epochs is None else self.epochs, 0)

    def signature(self) -> str:
        return repr(self)


@dataclass(frozen=True, eq=False, repr=False)
class WithEpoch(PipelineStage):
    """Give exactly `length` items on each rank, cycling if need be. See `Pipeline.with_epoch`."""

    length: int

    level = "rank"

    def __post_init__(self) -> None:
        check_count("The epoch's length", self.length, 0)

    def signature(self) -> str:
        return repr(self)


@dataclass(frozen=True, eq=False, repr=False)
class WithLength(PipelineStage):
    """Declare `len()` without changing the items. See `Pipeline.with_length`."""

    length: int

    def __post_init__(self) -> None:
        check_count("The length", self.length, 0)

    def signature(self) -> None:
        return None
