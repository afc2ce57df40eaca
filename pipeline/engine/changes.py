"""Finds how a pipeline's data differs from that of a state, where the rest of the epoch can go on all the same."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

from shardline.engine.planning.shape import Shape, all_within, branches_of, combined, own_digest
from shardline.engine.running.runtime import Runtime
from shardline.engine.state import describes, split_description
from shardline.sources.errors import ShardlineError, StateError
from shardline.stages.base.source import Listed
from shardline.stages.base.stage import Fallible, walk
from shardline.stages.mixtures import Combination, Mix

Totals = Callable[[int, int], tuple[int | None, bool]]
"""For a mixture's number and one of its pipelines: the items in an epoch, and whether they are countable."""


class Tree(NamedTuple):
    """A pipeline, with the number of its source, and the pipelines of its combination by name."""

    stages: Sequence[Any]
    number: int
    branches: dict[str | int, Tree]

    @staticmethod
    def of(stages: Sequence[Any], numbers: Iterator[int] | None = None) -> Tree:
        """That of the stages, which are numbered as `walk` lists them."""
        numbers = numbers or count()
        named = zip(getattr(stages[0], "names", ()), stages[0].branches())
        branches = {name: Tree.of(branch, numbers) for name, branch in named}
        return Tree(stages, [next(numbers) for _ in stages][0], branches)  # noqa: RUF015

    def names(self, prefix: str = "") -> dict[int, str]:
        """What each source is called, by its number: its names in the mixtures around it, joined by slashes."""
        named = [branch.names(f"{prefix}{name}/") for name, branch in self.branches.items()]
        return {k: v for each in named for k, v in each.items()} or {self.number: prefix[:-1] or "source"}

    def shape(self, runtime: Runtime, totals: Totals, earlier: Shape | None = None) -> Shape:
        """Its shape. Pipelines that the `earlier` one had keep their slots, and no slot is used twice."""
        source: Any = ["data", runtime.edition(self.number)] if isinstance(self.stages[0], Listed) else ["other"]
        if self.branches:
            before = {branch.name: branch for branch in branches_of(earlier)}
            unused, branches = count(found[0].slots if (found := combined(earlier)) else 0), []
            for index, (name, branch) in enumerate(self.branches.items()):
                slot, was = (before[name].slot, before[name].shape) if name in before else (next(unused), None)
                counted = totals(self.number, index) if _may_change(self.stages[0]) else (None, False)
                branches.append([name, slot, *counted, branch.shape(runtime, totals, was)])
            fallible = sum(isinstance(stage, Fallible) for stage in walk(self.stages[:1]))
            source = [
                "of",
                fallible,
                (repeats := getattr(self.stages[0], "repeats", None)) and list(repeats),
                branches,
                next(unused),
            ]
        return [own_digest(self.stages), sum(stage.setting() is not None for stage in self.stages), source]


def _may_change(stage: Combination) -> bool:
    return isinstance(stage, Mix) and all(isinstance(name, str) for name in stage.names)


def names_in(shape: Shape) -> list[Any]:
    """The names of all the pipelines within."""
    return [branch.name for inner in all_within(shape) for branch in branches_of(inner)]


def is_pinned(shape: Shape) -> bool:
    """Whether the slots are not simply the pipelines' numbers."""
    found = filter(None, map(combined, all_within(shape)))
    return any([branch.slot for branch in branches] != list(range(own.slots)) for own, branches in found)


def without_gone(shape: Shape, now: Shape) -> Shape:
    """An earlier shape, in which the pipelines that are gone have names that no later one will have."""
    if not combined(shape):
        return shape
    kept, branches = {branch.slot: branch.shape for branch in branches_of(now)}, []
    for branch in branches_of(shape):
        own = branch._replace(shape=without_gone(branch.shape, kept[branch.slot])) if branch.slot in kept else None
        branches.append(list(own or branch._replace(name=f"(the source that had slot {branch.slot})")))
    return [*shape[:2], [*shape[2][:3], branches, *shape[2][4:]]]


def history_after_change(history: list[Any], before: Shape, now: Shape) -> list[Any]:
    """`State.history`, in which each layout has the shape that it ran in."""
    return [[*segment[:3], without_gone(segment[3] if segment[3:] else before, now)] for segment in history]


def added_addresses(before: Shape, now: Shape, address: str = "") -> list[str]:
    """Those of the pipelines that only `now` has, as the planner makes them."""
    then, added = {branch.name: branch.shape for branch in branches_of(before)}, list[str]()
    for branch in branches_of(now):
        own = f"{address}{branch.slot}."
        added += added_addresses(then[branch.name], branch.shape, own) if branch.name in then else [own]
    return added


def with_present_tables(theirs: list[list[str]], ours: list[list[str]], of_order: bool) -> list[list[str]]:
    """A state's sources as if their tables gave today's values and, with `of_order`, made today's order."""
    sources = []
    for their, our in zip(theirs, ours):
        then, now = split_description(their[1]), split_description(our[1])
        fits = their[0] == our[0] and then[0] == now[0] and (of_order or then[2] == now[2])
        sources.append(our if fits else their)
    return sources if len(theirs) == len(ours) else theirs


class Comparison:
    """A state's shape and sources beside the pipeline's.

    Attributes:
        changes: In words. They are complete after `compare_data`.
        known: For each source that both have, by its number: what the state knew of it.
    """

    def __init__(self, tree: Tree, shape: Shape, sources: list[list[str]], countable: bool) -> None:
        self.changes, self.known = list[str](), dict[int, Any]()
        self._names, self._sources, self._kept = tree.names(), iter(sources), list[tuple[int, Any, str]]()
        self._countable, self._fractional = countable, set[int]()
        self._is_combined = bool(tree.branches)
        self._compare(tree, shape)

    def _compare(self, tree: Tree, shape: Shape) -> None:
        source = tree.stages[0]
        if shape[0] != own_digest(tree.stages):
            raise StateError(f"the seed of {source!r}, or a stage after it that fixes the order, is another")
        if shape[2][0] == "data":
            self.known[tree.number], description = next(self._sources)
            self._kept.append((tree.number, shape[2][1], description))
        if not (found := combined(shape)):
            return
        then = [branch.name for branch in found[1]]
        if then != list(tree.branches) and not (_may_change(source) and all(isinstance(name, str) for name in then)):
            raise StateError(f"{source!r} has other pipelines, and only a mixture of a dict by name can change them")
        repeats = dict(zip(source.names, getattr(source, "repeats", None) or ()))
        for branch, factor in zip(found[1], found[0].repeats or [1] * len(then)):
            if branch.name not in tree.branches:
                self.changes.append(f"source {branch.name!r} is gone")
                for _ in (inner for inner in all_within(branch.shape) if inner[2][0] == "data"):
                    next(self._sources)
            elif repeats.get(branch.name, 1) != factor:
                raise StateError(f"source {branch.name!r} has other repeats")
            else:
                self._compare(tree.branches[branch.name], branch.shape)
                self._fractional.update(tree.branches[branch.name].names() if factor % 1 else ())
        self.changes += [f"source {name!r} is new" for name in tree.branches if name not in then]
        if then != list(tree.branches) and set(then) == set(tree.branches):
            self.changes.append("the sources are listed in another order")

    def compare_data(self, runtime: Runtime) -> None:
        """Check that each source has all that it had, once the runtime knows no more of them than the state did."""
        for number, edition, description in self._kept:
            now, name = runtime.edition(number), f"source {self._names[number]!r}" if self._is_combined else "the data"
            try:
                fits = edition[0] <= now[0] and len(edition[1]) <= len(now[1])
                fits = fits and describes(description, runtime.catalog(number, [edition]))
            except ShardlineError:
                fits = False
            if runtime.catalog(number).known != self.known[number]:
                raise StateError(f"{name} was known by its {self.known[number]}, and now is not. Index the new shards")
            if not fits:
                raise StateError(
                    f"{name} is not what it was with files added or keys dropped. List new files after the old ones, "
                    "and put further keys at the end of the drop= list, or in a further .subset(drop=...)"
                )
            if now != edition and runtime.catalog(number).drawing:
                raise StateError(f"{name} has changed, and this epoch's draws were made by its old weights")
            if now != edition and number in self._fractional and not self._countable:
                raise StateError(
                    f"{name} has changed, and its share of a fraction in repeats= was fixed by its old size"
                )
            dropped = sum(summary[0] for summary in now[1]) - sum(summary[0] for summary in edition[1])
            self.changes += [f"{name} has {now[0] - edition[0]} more files"] * (now[0] > edition[0])
            self.changes += [f"{name} drops {f'{dropped} ' * (dropped > 0)}more keys"] * (now[1] != edition[1])
