"""Binds a list of stages to one reader, from the last stage back to the source."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from shardline.stages.core.context import Context
from shardline.stages.core.cut import Cut
from shardline.stages.core.flow import Flow
from shardline.stages.core.lanes import Merged
from shardline.stages.core.runtime import walk
from shardline.stages.core.stage import PipelineStage
from shardline.stages.work.sample_stage import SampleStage


def bind(stages: Sequence[PipelineStage], context: Context) -> Flow:
    """The flow of the last stage. A rank splits into its lanes at the last stage that works by lane."""
    *before, stage = stages
    context = context.but(
        place=sum(earlier.signature() is not None for earlier in before),
        depth=sum(isinstance(earlier, SampleStage) for earlier in walk(before)),
    )
    if not context.in_lane and stage.level == "lane" and all(inner.level != "rank" for inner in walk(stages)):
        settings = [inner.setting() for inner in walk(stages) if inner.signature()]
        return Merged(partial(bind, stages), context.but(in_lane=True, settings_before=settings))
    if context.span and not stage.takes_span:
        return Cut(bind(stages, context.alone()), context, *context.span)
    flow = stage.flow(partial(bind, before), context)
    return context.at_source(flow) if context.at_source and not before and not stage.branches() else flow
