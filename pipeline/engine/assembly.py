"""Checks a list of stages, adds the implied ones, and folds the directives into the source."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from shardline.sources.errors import UsageError
from shardline.stages.agree import EndTogether
from shardline.stages.core.runtime import walk
from shardline.stages.core.stage import PipelineStage, brief
from shardline.stages.device import ToDevice
from shardline.stages.epochs import Repeat, Slice, WithLength
from shardline.stages.parallel import Parallel
from shardline.stages.reading.ranks import SplitByRank
from shardline.stages.reading.source import Directive, ResampleShards, ShuffleShards, Source, SplitByWorker
from shardline.stages.reading.subset import Subset
from shardline.stages.shuffle import Shuffle
from shardline.stages.work.sample_stage import SampleStage

_ORDER = (Subset, ResampleShards, ShuffleShards, SplitByRank, SplitByWorker)


class Assembly:
    """The stages of a pipeline, in the forms that users and the engine need.

    Attributes:
        given: As they were written.
        shown: With the implied ones, and the directives where they take effect.
        bound: With the directives folded into the source.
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
            if isinstance(rest[at], Shuffle) and getattr(rest[at - 1], "deferred", False):
                rest[at - 1], rest[at] = rest[at], rest[at - 1]
        directives = _directives(source, stages, shuffled=_implies_shard_shuffle(rest))
        self.given, self.source = tuple(stages), source
        self.shown = (source, *directives, *rest)
        self.bound = (source.directed(directives), *rest)
        self.ranks = next(stage for stage in directives if isinstance(stage, SplitByRank))
        self.splits_by_worker = next(stage for stage in directives if isinstance(stage, SplitByWorker)).enabled
        last = next(stage for stage in reversed(self.bound) if isinstance(stage, WithLength) or stage.signature())
        self.declared = int(last.length) if isinstance(last, WithLength) else None
        _check_order(rest, walk(self.bound))

    def settings(self) -> list[Any]:
        """What changes the order but may differ at a resume."""
        return [stage.setting() for stage in walk(self.bound) if stage.setting() is not None]

    def with_settings(self, settings: list[Any]) -> tuple[PipelineStage, ...]:
        """The bound stages as they were when `settings` were saved."""
        return _restored(self.bound, iter(settings))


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


def _check_order(rest: Sequence[PipelineStage], everything: Sequence[PipelineStage]) -> None:
    if sum(isinstance(stage, Parallel) for stage in everything) > 1:
        raise UsageError("parallel() covers all the stages before it, mixed pipelines too. Use it once, late.")
    for number, stage in enumerate(rest):
        later = rest[number + 1 :]
        if isinstance(stage, Source):
            raise UsageError(f"{stage!r} is a second source. Combine pipelines with sl.mix or sl.concat.")
        if isinstance(stage, ToDevice) and any(isinstance(other, Parallel) for other in later):
            raise UsageError("Put to_device() after parallel(): workers cannot use the training process's device.")
        if isinstance(stage, EndTogether):
            for other in later:
                if other.signature() or not isinstance(other, (SampleStage, ToDevice, WithLength)):
                    raise UsageError(f"Put {other!r} before end_together(), which must see each step as it is taken.")


def _restored(stages: Sequence[PipelineStage], settings: Iterator[Any]) -> tuple[PipelineStage, ...]:
    restored = []
    for stage in stages:
        if branches := stage.branches():
            stage = stage.with_branches(tuple(_restored(branch, settings) for branch in branches))
        restored.append(stage if stage.setting() is None else stage.with_setting(next(settings)))
    return tuple(restored)
