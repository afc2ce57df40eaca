"""Pipelines made of other pipelines."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, replace
from typing import Any, Literal

from shardline.pipeline import Pipeline, assembly_of, inherit_commits
from shardline.sources.errors import UsageError
from shardline.stages import Concat, Interleave, Mix, SplitByRank, SplitByWorker
from shardline.stages.base.arguments import OnError
from shardline.stages.mixtures import Combination

Pipelines = Sequence[Pipeline] | Mapping[str, Pipeline]
PerSource = Sequence[float] | Mapping[str, float]


def mix(
    pipelines: Pipelines,
    weights: PerSource | None = None,
    *,
    until: Literal["first", "last", "never"] = "last",
    repeats: PerSource | None = None,
    schedule: Mapping[int, PerSource] | None = None,
    exact: int | None = None,
    batched: int | None = None,
    tag: str | None = None,
    seed: int = 0,
    on_error: OnError = "raise",
    by: str | Callable[[Any], int] | None = None,
) -> Pipeline:
    """Draw from several pipelines at random, by weight. A mixture of countable pipelines is countable.

    The mixture divides among the ranks as its pipelines do; `.split_by_rank()` changes that.

    Args:
        pipelines: A list, or a dict by name. The other arguments may then be dicts by name too.
        weights: Each source's share of the draws. By default, by size if all are finite and known, else
            equal. They may differ at a resume: each source keeps its place.
        until: "last" gives every sample once, going on without the sources that have run out. "first"
            ends when one runs out, so that the weights hold throughout. "never" cycles every source.
        repeats: How often to go through each source. A fraction needs the source's count.
        schedule: New weights from some number of items on, counted over all ranks in the pass.
        exact: Give each source exactly its share of every so many items on a rank: pass the batch size.
        batched: Batch each source apart, at this size, so that a batch has one source, the same on all ranks.
        tag: A field in which a dict gets its source's name or number. A tuple gets it as its last element.
        seed: Fixes the draws, and with each pipeline's own seed, its order.
        on_error: The default for every stage that has none.
        by: Make the weights shares of the items' sizes, and not of their number: a field, whose length or whole
            number is the size, such as "input_ids", or a cheap function of the item. `schedule` then counts sizes.
            The mixture is not countable.

    >>> both = sl.mix({"a": sl.mock("a", 60), "b": sl.mock("b", 60)}, [3, 1], until="first", exact=4)
    >>> len(both), sorted(next(iter(both.batched(4))))
    (80, ['a', 'a', 'a', 'b'])
    """
    names, chosen = _named(pipelines)
    if batched is not None:
        if exact is not None:
            raise UsageError("exact= puts every source in each batch, and batched= only one. Choose one of them.")
        chosen = [pipeline.batched(batched) for pipeline in chosen]
    points = {0: weights, **(schedule or {})}
    stage = Mix(
        tuple(assembly_of(pipeline).folded for pipeline in chosen),
        names,
        schedule=tuple((start, _in_order("weights", points[start], names)) for start in sorted(points)),
        until=until,
        repeats=_in_order("repeats", repeats, names),
        exact=exact,
        by=by,
        tag=tag,
        seed=seed,
        on_error=on_error,
    )
    return _divided_alike(stage, chosen)


def interleave(pipelines: Pipelines, *, tag: str | None = None, seed: int = 0, on_error: OnError = "raise") -> Pipeline:
    """One item from each pipeline in turn, until all have ended. The arguments are those of `mix`.

    >>> "".join(sl.interleave([sl.mock("a", 4), sl.mock("b", 2)]))
    'ababaa'
    """
    return _combined(Interleave, pipelines, tag=tag, seed=seed, on_error=on_error)


def concat(pipelines: Pipelines, *, tag: str | None = None, seed: int = 0, on_error: OnError = "raise") -> Pipeline:
    """One pipeline after another. The arguments are those of `mix`.

    >>> "".join(sl.concat([sl.mock("a", 4), sl.mock("b", 2)]))
    'aaaabb'
    """
    return _combined(Concat, pipelines, tag=tag, seed=seed, on_error=on_error)


def _combined(kind: type[Combination], pipelines: Pipelines, **options: Any) -> Pipeline:
    names, chosen = _named(pipelines)
    return _divided_alike(kind(tuple(assembly_of(pipeline).folded for pipeline in chosen), names, **options), chosen)


def _named(pipelines: Pipelines) -> tuple[tuple[str | int, ...], list[Pipeline]]:
    if isinstance(pipelines, Mapping):
        named: dict[str | int, Pipeline] = dict(pipelines.items())
    else:
        named = dict(enumerate(pipelines)) if isinstance(pipelines, (list, tuple)) else {}
    if not named or not all(isinstance(pipeline, Pipeline) for pipeline in named.values()):
        raise UsageError("Expected a list or a dict of one or more pipelines, such as [sl.shards(a), sl.shards(b)].")
    return tuple(named), list(named.values())


def _in_order(what: str, numbers: PerSource | None, names: tuple[str | int, ...]) -> tuple[float, ...] | None:
    if numbers is None:
        return None
    if isinstance(numbers, Mapping):
        by_name: dict[Any, float] = (dict.fromkeys(names, 1.0) if what == "repeats" else {}) | dict(numbers)
        if set(by_name) != set(names):
            raise UsageError(f"{what} names {list(numbers)}, but the pipelines are {list(names)}.")
        numbers = [by_name[name] for name in names]
    try:
        return tuple(float(number) for number in numbers)
    except (TypeError, ValueError):
        raise UsageError(f"{what} needs a number for each pipeline, not {numbers!r}.") from None


def _divided_alike(stage: Combination, pipelines: list[Pipeline]) -> Pipeline:
    """The combination, under the settings for ranks and workers that its pipelines were given."""
    assemblies = [assembly_of(pipeline) for pipeline in pipelines]

    def settings(ranks: SplitByRank) -> tuple[Any, ...]:
        return (*astuple(replace(ranks, group=None)), id(ranks.group))

    given = {settings(assembly.ranks): assembly.ranks for assembly in assemblies}
    if len(given) > 1 and all(ranks.enabled for ranks in given.values()):
        given.pop(settings(SplitByRank()), None)
    workers = {assembly.splits_by_worker for assembly in assemblies}
    if len(given) > 1 or len(workers) > 1:
        raise UsageError(
            f"The pipelines divide among ranks or workers in different ways: {list(given.values())}. Give them "
            "the same settings, or leave those out and call .split_by_rank(...) on the combination."
        )
    combined = Pipeline(stage, *given.values(), SplitByWorker(workers.pop()))
    inherit_commits(combined, pipelines)
    if epoch := max(pipeline.epoch for pipeline in pipelines):
        combined.set_epoch(epoch)
    return combined
