"""Checks a list of stages, adds the implied ones, and folds the directives into the source."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from shardline.engine.planning.checks import check_order
from shardline.sources.errors import UsageError
from shardline.stages import Repeat, Shuffle, Slice, SplitByRank, Subset, WithLength
from shardline.stages.base.arguments import brief
from shardline.stages.base.source import Directive, ResampleShards, ShuffleShards, Source, SplitByWorker
from shardline.stages.base.stage import PipelineStage, walk
from shardline.stages.inputs.indices import Load
from shardline.stages.mixtures import Combination

_ORDER = (Subset, ResampleShards, ShuffleShards, SplitByRank, SplitByWorker)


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
        directives = _directives(source, stages, shuffled=_implies_shard_shuffle(rest))
        self.given, self.source = tuple(stages), source
        self.shown = (source, *directives, *rest)
        self.folded = (source.directed(directives), *rest)
        self.ranks = next(stage for stage in directives if isinstance(stage, SplitByRank))
        self.splits_by_worker = next(stage for stage in directives if isinstance(stage, SplitByWorker)).enabled
        last = next(stage for stage in reversed(self.folded) if isinstance(stage, WithLength) or stage.signature())
        self.declared = int(last.length) if isinstance(last, WithLength) else None
        check_order(rest, walk(self.folded))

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
    """The last directive of each kind, implied or written, and every subset."""
    implied = (SplitByRank(), SplitByWorker(), *([ShuffleShards()] * shuffled), *source.implied())
    written = [stage for stage in stages if isinstance(stage, Directive)]
    for stage in written:
        if not isinstance(stage, (*_ORDER, *map(type, implied))):
            raise UsageError(f"{stage!r} does not apply to {source!r}.")
    chosen = {id(stage) if isinstance(stage, Subset) else type(stage): stage for stage in (*implied, *written)}
    return tuple(sorted(chosen.values(), key=lambda stage: (*_ORDER, type(stage)).index(type(stage))))


def _restored(stages: Sequence[PipelineStage], settings: Iterator[Any]) -> tuple[PipelineStage, ...]:
    restored = []
    for stage in stages:
        if isinstance(stage, Combination):
            stage = replace(stage, pipelines=tuple(_restored(branch, settings) for branch in stage.pipelines))
        restored.append(stage if stage.setting() is None else stage.with_setting(next(settings)))
    return tuple(restored)
