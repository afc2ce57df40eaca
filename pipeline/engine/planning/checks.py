"""Arrangements of stages that are refused, or that get a warning."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile

from shardline import stages
from shardline.engine.planning.plan import Node
from shardline.sources.errors import UsageError
from shardline.stages.base.arguments import check_count
from shardline.stages.base.source import Listed, Source
from shardline.stages.base.stage import PipelineStage, SampleStage, WindowStage
from shardline.stages.distill.augmenting import Augmenting
from shardline.stages.inputs.indices import Indices


def check_order(rest: Sequence[PipelineStage], everything: Sequence[PipelineStage]) -> None:
    """Raise `UsageError` for a stage that cannot follow the source and the others in `rest`."""
    if sum(isinstance(stage, stages.Parallel) for stage in everything) > 1:
        raise UsageError("parallel() covers all the stages before it, mixed pipelines too. Use it once, late.")
    for number, stage in enumerate(rest):
        later = rest[number + 1 :]
        if isinstance(stage, Source):
            raise UsageError(f"{stage!r} is a second source. Combine pipelines with sl.mix or sl.concat.")
        if isinstance(stage, WindowStage):
            check_count(f"The attribute `window` of {type(stage).__name__}", getattr(stage, "window", None))
        if isinstance(stage, stages.ToDevice) and any(isinstance(other, stages.Parallel) for other in later):
            raise UsageError("Put to_device() after parallel(): workers cannot use the training process's device.")
        for other in later if isinstance(stage, stages.EndTogether) else ():
            if other.signature() or not isinstance(other, (SampleStage, stages.ToDevice, stages.WithLength)):
                raise UsageError(f"Put {other!r} before end_together(), which must see each step as it is taken.")


def check_plan(root: Node, everything: Sequence[PipelineStage]) -> list[str]:
    """Raise `UsageError` if the plan cannot work. Otherwise, give what each of its passes should warn of."""
    warnings = []
    for node in root.walk():
        if node.kind in ("frames", "episodes"):
            _check_before_episodes(everything[: node.number])
        if node.kind in ("generate", "iterate") and node.stage.live:
            warnings += _check_after_live_source(node, everything[node.number + 1 :])
        on_threads = (*node.member_steps, *node.steps) if node.pool == "threads" else ()
        if any(isinstance(step.work, Augmenting) and step.work.runs_user_code for step in on_threads):
            warnings.append(
                'With mode="threads" the global random generators are not seeded, so an augmentation replays only if '
                "it draws from sl.rng() or sl.distill.seed(). For torchvision transforms, leave the mode out."
            )
    return warnings


def _check_before_episodes(earlier: Sequence[PipelineStage]) -> None:
    for stage in reversed(earlier):
        shuffled = isinstance(stage, Listed) and (stage.shuffles() or stage.find(stages.ResampleShards))
        if shuffled or isinstance(stage, stages.Shuffle) or (isinstance(stage, Indices) and stage.weights is not None):
            raise UsageError(
                "windows(episode=) needs the frames in their stored order. Shuffle only after it, with "
                ".shuffle(n), and keep .shuffle_shards(False)."
            )
        if isinstance(stage, (stages.Repeat, stages.WithEpoch, stages.Mix, stages.Interleave)):
            raise UsageError(f"{stage!r} could join the frames of two episodes. Put it after windows(episode=).")
        if isinstance(stage, Source):
            return


def _check_after_live_source(source: Node, later: Sequence[PipelineStage]) -> list[str]:
    between = list(takewhile(lambda stage: not isinstance(stage, (stages.WithEpoch, stages.Slice)), later))
    one_by_one = all(type(s) is stages.Batch or (isinstance(s, SampleStage) and not s.many) for s in between)
    if not 0 < len(between) < len(later) or (one_by_one and not source.placement.parallel):
        return []
    return [
        f"{source.stage!r} is live, and what the stages before {later[len(between)]!r} hold when the epoch "
        "ends is dropped. To lose nothing, put with_epoch or slice directly after the source."
    ]
