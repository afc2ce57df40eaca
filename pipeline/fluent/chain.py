"""What the fluent methods need of a pipeline."""

from __future__ import annotations

from typing import TypeVar

from shardline.engine.progress import Progress
from shardline.stages.base.stage import PipelineStage

Self = TypeVar("Self", bound="Chain")


class Chain:
    """Something to which stages can be appended."""

    _progress: Progress

    def compose(self: Self, *stages: PipelineStage) -> Self:
        raise NotImplementedError

    @property
    def stages(self) -> tuple[PipelineStage, ...]:
        raise NotImplementedError
