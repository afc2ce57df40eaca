"""How `elastic=True` changes a plan: all that could depend on the world size is done within the lanes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from shardline import stages
from shardline.engine.planning.plan import Node
from shardline.stages.base.stage import Composite, SampleStage, walk
from shardline.stages.planned import is_planned
from shardline.stages.ranks import ExpectRanks

_ON_THE_RANK = (stages.Slice, stages.WithEpoch, stages.EndTogether, stages.ToDevice)
_PASSIVE = (stages.Parallel, stages.WithLength, stages.Repeat, ExpectRanks)


class Split(NamedTuple):
    """Where a pipeline's lanes are merged.

    Attributes:
        stages: How many of its stages run in the lanes.
        keeps_turns: Whether the next stage can take the empty places of lanes that have ended.
        cycles: The number of stages before a later `with_epoch`, whose cycles are then the lanes' own.
        ends_with_first: Whether the epoch ends as soon as a lane has.
    """

    stages: int
    keeps_turns: bool = False
    cycles: int | None = None
    ends_with_first: bool = False


def split_of(pipeline: Sequence[Any]) -> Split:
    """Lanes do everything but the last batching, and the work that can be fused with it."""
    first = next(n for n in range(len(pipeline) + 1) if n == len(pipeline) or _is_on_the_rank(pipeline, n))
    later, count = pipeline[first:], first
    while later and isinstance(later[0], stages.Batch) and _is_fused(pipeline[count - 1], pipeline[0].on_error):
        count -= 1
    cycles = next((first + n for n, stage in enumerate(later) if isinstance(stage, stages.WithEpoch)), None)
    if any(isinstance(stage, stages.Slice) for stage in pipeline[first:cycles]):
        cycles = None
    keeps_turns = bool(later) and isinstance(later[0], (stages.Batch, stages.EndTogether))
    ends = any(isinstance(stage, stages.EndTogether) and stage.until == "first" for stage in later)
    return Split(count, keeps_turns, cycles, ends)


def split_for_replacing(pipeline: Sequence[Any]) -> Split | None:
    """A countable pipeline keeps its order. Only where its bad samples find their replacements changes."""
    first = next(n for n in range(len(pipeline) + 1) if n == len(pipeline) or _has_rank_stage(pipeline[: n + 1]))
    first = max([first, *(n + 1 for n, stage in enumerate(pipeline) if is_planned(stage))])
    replaces = any(getattr(stage, "on_error", None) == "replace" for stage in walk(pipeline[:first]))
    return Split(first) if replaces else None


def _has_rank_stage(pipeline: Sequence[Any]) -> bool:
    return any(stage.level == "rank" for stage in walk(pipeline))


def _is_on_the_rank(pipeline: Sequence[Any], number: int) -> bool:
    if not isinstance(pipeline[number], stages.Batch):
        return isinstance(pipeline[number], _ON_THE_RANK)
    later = pipeline[number + 1 :]
    return all(isinstance(s, (*_ON_THE_RANK, *_PASSIVE)) or (isinstance(s, SampleStage) and not s.many) for s in later)


def _is_fused(stage: Any, on_error: Any) -> bool:
    plain = isinstance(stage, SampleStage) and not isinstance(stage, Composite) and stage.pooled and not stage.many
    return plain and (stage.on_error or on_error) == "raise"


def below_packing(node: Node, wrap: Callable[[Node], Node]) -> Node | None:
    """`node` with the input of its first packing stage wrapped, or None if it does not pack."""
    if node.kind not in ("samples", "shuffle", "window", "pack", "fill", "close"):
        return None
    inner = below_packing(node.inputs[0], wrap)
    if inner is None and node.kind != "samples" and isinstance(node.stage, (stages.Pack, stages.PackWhole)):
        inner = wrap(node.inputs[0])
    return inner and replace(node, inputs=(inner,))
