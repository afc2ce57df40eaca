"""A pipeline's sources and mixtures as a state records them, so that it can be planned as it was after they change.

A shape is JSON: [a digest of the pipeline's own stages, how many of them have a setting, its source]. The source is
["data", its edition], ["of", what `Combined` has] or ["other"].
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from shardline.sources.hashing import digest
from shardline.stages.base.source import Source
from shardline.stages.base.stage import PipelineStage
from shardline.stages.mixtures import Combination, Mix

Shape = list[Any]


class Branch(NamedTuple):
    """One pipeline of a combination.

    Attributes:
        slot: Takes the place of its number in its seeds, so that they stay when others are added or removed.
        total: Its items in an epoch, if that is known. With `countable`, it is all that is needed of a removed one.
    """

    name: str | int
    slot: int
    total: int | None
    countable: bool
    shape: Shape


class Combined(NamedTuple):
    """`fallible` counts the stages within, which sets the seeds of those after. `slots` counts those that
    this epoch has used. `setting` is added by `as_it_was`.
    """

    fallible: int
    repeats: list[float] | None
    branches: list[Any]
    slots: int
    setting: Any = None


def combined(shape: Shape | None) -> tuple[Combined, list[Branch]] | None:
    """What a shape says of the combination that its pipeline starts with, if it does."""
    if not shape or shape[2][0] != "of":
        return None
    own = Combined(*shape[2][1:])
    return own, [Branch(*branch) for branch in own.branches]


def branches_of(shape: Shape | None) -> list[Branch]:
    """Those of its combination, or none."""
    return found[1] if (found := combined(shape)) else []


def all_within(shape: Shape) -> Iterator[Shape]:
    """The shapes of all its pipelines, in the order of their stages' numbers."""
    for branch in branches_of(shape):
        yield from all_within(branch.shape)
    yield shape


def own_digest(pipeline: Sequence[Any]) -> str:
    """Tells the stages that fix a pipeline's order, but not which pipelines its mixture has."""
    source: Source = pipeline[0]
    first: Any = source.signature()
    if isinstance(source, Combination):
        first = [
            type(source).__name__,
            source.shuffled,
            *([source.until, not source.by] if isinstance(source, Mix) else []),
        ]
    return digest([int(source.seed), first, *filter(None, (stage.signature() for stage in pipeline[1:]))])[:6]


def as_it_was(pipeline: Sequence[Any], shape: Shape, settings: list[Any]) -> tuple[tuple[PipelineStage, ...], Shape]:
    """The stages with the settings that were saved beside `shape`. The shape gets those of changed mixtures."""
    shape = copy.deepcopy(shape)
    return _restored(pipeline, shape, iter(settings)), shape


def _restored(pipeline: Sequence[Any], shape: Shape, settings: Iterator[Any]) -> tuple[PipelineStage, ...]:
    source, rest = pipeline[0], list(pipeline)
    if isinstance(source, Combination):
        present = dict(zip(source.names, source.pipelines))
        for branch in branches_of(shape):
            if branch.name in present:
                present[branch.name] = _restored(present[branch.name], branch.shape, settings)
            else:
                for _ in range(sum(inner[1] for inner in all_within(branch.shape))):
                    next(settings)
        source = rest[0] = replace(source, pipelines=tuple(present.values()))
        if tuple(branch.name for branch in branches_of(shape)) != source.names:
            shape[2].append(next(settings))
            return source, *(s if s.setting() is None else s.with_setting(next(settings)) for s in rest[1:])
    return tuple(s if s.setting() is None else s.with_setting(next(settings)) for s in rest)
