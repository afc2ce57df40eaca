"""Making ranks agree on the end of an epoch whose length is unknown."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from shardline.stages.base.arguments import check_choice
from shardline.stages.base.stage import PipelineStage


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
