"""Stages that set where an epoch ends."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from shardline.stages.base.arguments import check_choice, check_count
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


@dataclass(frozen=True, eq=False, repr=False)
class EndTogether(PipelineStage):
    """End every rank's epoch at the same step. See `Pipeline.end_together`."""

    until: Literal["first", "last"] = "first"
    timeout: float = 600.0

    level = "rank"

    def __post_init__(self) -> None:
        check_choice("until", self.until, ("first", "last"))

    def signature(self) -> str:
        return f"EndTogether({self.until!r})"
