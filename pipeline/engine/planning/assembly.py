"""Checks a list of stages, adds the implied ones, and folds the directives into the source."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from shardline import stages
from shardline.engine.planning.episodes import check_episodes, with_mixed_windows
from shardline.engine.planning.plan import Node
from shardline.sources.errors import UsageError
from shardline.stages import Repeat, RepeatSamples, Shuffle, Slice, SplitByRank, Weigh, WithLength
from shardline.stages.base.arguments import brief, check_count
from shardline.stages.base.source import (
    Directive,
    Listed,
    Narrowing,
    ResampleShards,
    ShuffleShards,
    Source,
    SplitByWorker,
)
from shardline.stages.base.stage import Composite, PipelineStage, SampleStage, WindowStage, walk
from shardline.stages.distill.augmenting import Augmenting
from shardline.stages.inputs.indices import Load
from shardline.stages.mixtures import Combination
from shardline.stages.planned import PlannedBy, is_planned
from shardline.stages.ranks import ExpectRanks

_ORDER = (Narrowing, Weigh, ResampleShards, ShuffleShards, RepeatSamples, SplitByRank, SplitByWorker)


class Assembly:
    """The stages of a pipeline, in the forms that users and the engine need.

    Attributes:
        given: As they were written.
        shown: With the implied ones, and the directives where they take effect.
        folded: With the directives folded into the source.
        declared: The length that `with_length` declares, if no later stage changes the count.
    """

    def __init__(self, stages: Sequence[PipelineStage]) -> None:
        for stage in stages:
            if not isinstance(stage, PipelineStage):
                raise UsageError(f"{brief(stage)} is not a PipelineStage. Add a function with .map() or .compose().")
        if not stages or not isinstance(source := stages[0], Source):
            raise UsageError("A pipeline starts with a source, such as sl.shards(...) or ListShards(...).")
        rest = [stage for stage in stages[1:] if not isinstance(stage, Directive)]
        for at in range(1, len(rest)):
            # A dataset is loaded after a shuffle that directly follows it, so that the window holds indices.
            if isinstance(rest[at], Shuffle) and isinstance(rest[at - 1], Load):
                rest[at - 1], rest[at] = rest[at], rest[at - 1]
        copied = any(isinstance(stage, RepeatSamples) for stage in stages)
        directives = _directives(source, stages, shuffled=copied or _implies_shard_shuffle(rest))
        self.given, self.source = tuple(stages), source
        self.shown = (source, *directives, *rest)
        directed = source.directed((*directives, *_planning(source, directives, rest)))
        self.folded = with_mixed_windows(directed, rest)
        self.ranks = next(stage for stage in directives if isinstance(stage, SplitByRank))
        self.splits_by_worker = next(stage for stage in directives if isinstance(stage, SplitByWorker)).enabled
        check_order(rest, walk(self.folded))
        last = next(stage for stage in reversed(self.folded) if isinstance(stage, WithLength) or stage.signature())
        self.declared = int(last.length) if isinstance(last, WithLength) else None

    def settings(self) -> list[Any]:
        """What changes the order but may differ at a resume."""
        return [stage.setting() for stage in walk(self.folded) if stage.setting() is not None]

    def with_settings(self, settings: list[Any]) -> tuple[PipelineStage, ...]:
        """The folded stages as they were when `settings` were saved."""
        return _restored(self.folded, iter(settings))


def _implies_shard_shuffle(rest: Sequence[PipelineStage]) -> bool:
    """A shuffle does, unless that would change which samples an earlier slice of the data keeps."""
    kinds = [type(stage) for stage in rest if isinstance(stage, (Shuffle, Slice, Repeat))]
    return Shuffle in kinds and kinds[0] is not Slice


def _directives(source: Source, stages: Sequence[PipelineStage], shuffled: bool) -> tuple[Directive, ...]:
    """The last directive of each kind, implied or written, and every one that narrows the data, in their order."""
    implied = (SplitByRank(), SplitByWorker(), *([ShuffleShards()] * shuffled), *source.implied())
    written = [stage for stage in stages if isinstance(stage, Directive)]
    for stage in written:
        if not isinstance(stage, (*_ORDER, *map(type, implied))):
            raise UsageError(f"{stage!r} does not apply to {source!r}.")
    chosen = {_slot(stage): stage for stage in (*implied, *written)}
    return tuple(sorted(chosen.values(), key=lambda stage: [*(isinstance(stage, k) for k in _ORDER), True].index(True)))


def _slot(directive: Directive) -> object:
    """Of directives that agree in this, only the last holds."""
    if isinstance(directive, Narrowing):
        return id(directive)
    return ShuffleShards if isinstance(directive, ShuffleShards) else type(directive)


def hinders_planning(stage: PipelineStage) -> bool:
    """Whether groups that come after this stage cannot be planned at the source."""
    if isinstance(stage, SampleStage):
        return stage.many or not stage.pooled or isinstance(stage, (Augmenting, Composite))
    return isinstance(stage, RepeatSamples) or not isinstance(stage, (Directive, Shuffle, WithLength, ExpectRanks))


def _planning(source: Source, directives: Sequence[Directive], rest: Sequence[PipelineStage]) -> list[PlannedBy]:
    """The directive of the stage whose groups are planned, if there is one."""
    found = []
    for number, stage in enumerate(rest):
        if not is_planned(stage):
            continue
        if not isinstance(source, Listed):
            raise UsageError(
                f"{stage!r} is planned from the table of one source, and {source!r} has none. In a mixture, apply it "
                "to each pipeline before combining them."
            )
        for earlier in filter(hinders_planning, (*directives, *rest[:number])):
            raise UsageError(
                f"{stage!r} is planned before anything is read, so only a shuffle and stages that turn one sample "
                f"into one can come before it, not {earlier!r}. Put that after it, or filter with .where()."
            )
        shuffles = [int(earlier.size) for earlier in rest[:number] if isinstance(earlier, Shuffle)]
        found.append(PlannedBy(stage, max([int(stage.window), *shuffles]), bool(shuffles)))
    return found


def _restored(stages: Sequence[PipelineStage], settings: Iterator[Any]) -> tuple[PipelineStage, ...]:
    restored = []
    for stage in stages:
        if isinstance(stage, Combination):
            stage = replace(stage, pipelines=tuple(_restored(branch, settings) for branch in stage.pipelines))
        restored.append(stage if stage.setting() is None else stage.with_setting(next(settings)))
    return tuple(restored)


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
    warnings = check_episodes(root, everything)
    for node in root.walk():
        if node.kind in ("generate", "iterate") and node.stage.live:
            warnings += _check_after_live_source(node, everything[node.number + 1 :])
        on_threads = (*node.member_steps, *node.steps) if node.pool == "threads" else ()
        if any(isinstance(step.work, Augmenting) and step.work.runs_user_code for step in on_threads):
            warnings.append(
                'With mode="threads" the global random generators are not seeded, so an augmentation replays only if '
                "it draws from sl.rng() or sl.distill.seed(). For torchvision transforms, leave the mode out."
            )
    return warnings


def _check_after_live_source(source: Node, later: Sequence[PipelineStage]) -> list[str]:
    between = list(takewhile(lambda stage: not isinstance(stage, (stages.WithEpoch, stages.Slice)), later))
    one_by_one = all(type(s) is stages.Batch or (isinstance(s, SampleStage) and not s.many) for s in between)
    if not 0 < len(between) < len(later) or (one_by_one and not source.placement.parallel):
        return []
    return [
        f"{source.stage!r} is live, and what the stages before {later[len(between)]!r} hold when the epoch "
        "ends is dropped. To lose nothing, put with_epoch or slice directly after the source."
    ]
