"""Fused per-sample stages, and how they run on some items, in whichever thread or process."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardline.sources.hashing import Numbers, Seeds, spread
from shardline.sources.limits import Limits
from shardline.stages.core.faults import Fault, is_fatal
from shardline.stages.core.items import Items, as_list
from shardline.stages.core.randomness import Scope
from shardline.stages.core.watchdog import Busy
from shardline.stages.work.room import Room, Slabs

PART = 32
"""The most samples of a batch that go through the stages together, so that they stay in the cache."""
_QUICK_SECONDS = 30e-6  # Samples that take less are small, and many more fit.


class Work(NamedTuple):
    """What `apply_all` gets beside the values. `room` is the batch's, in which they start at `start`."""

    seeds: Seeds
    labels: Any
    limits: Limits
    room: Room | None = None
    start: int = 0

    def allocate(self, name: str, count: int, shape: tuple[int, ...]) -> NDArray[np.uint8]:
        """Room for `count` images of the field `name`: in their batch, if all the values have one."""
        if self.room is None or count != len(self.seeds):
            return np.empty((count, *shape), np.uint8)
        return self.room.part(name, shape, self.start, count)


class Step(NamedTuple):
    """One stage of a program, by its number in the runtime. `salt` sets its seeds apart."""

    stage: int
    salt: int
    skips: bool


class Program(NamedTuple):
    """`steps` run on each item. If the items are groups, `inner` runs on their members first."""

    steps: tuple[Step, ...]
    inner: tuple[Step, ...]
    limits: Limits
    reader: tuple[int, int]


class Group(NamedTuple):
    """The members of a batch, ready to be collated."""

    items: Items
    room: Room


class Report(NamedTuple):
    """How one step went on some items."""

    stage: int
    given: int
    seconds: float
    faults: list[Fault]


@dataclass
class Outcome:
    """What came of some items. `origins` has each result's input, or is None if they match one to one."""

    items: Items
    origins: Numbers | None = None
    reports: list[Report] = field(default_factory=list)


class Runner:
    """Runs programs. `stages` is indexed by `Step.stage`."""

    def __init__(self, stages: Sequence[Any], slabs: Slabs, seeds_globals: bool) -> None:
        self._stages, self._slabs, self._seeds_globals = stages, slabs, seeds_globals
        self._part = PART

    def run(self, program: Program, items: Items) -> Outcome:
        """Do all the work on `items`."""
        if not program.inner:
            return self.steps(program, program.steps, items)
        groups, rooms = items.values, self.rooms(items)
        parts = [list(self._in_parts(program, group, room)) for group, room in zip(groups, rooms)]
        return self.finish(program, items, rooms, parts)

    def _in_parts(self, program: Program, group: Items, room: Room) -> Iterator[Outcome]:
        start = 0
        while start < len(group):
            part, began = group[start : start + self._part], time.perf_counter()
            yield self.steps(program, program.inner, part, room, start)
            start, quick = start + len(part), time.perf_counter() - began < len(part) * _QUICK_SECONDS
            self._part = 8 * PART if quick else PART

    def rooms(self, items: Items) -> list[Room]:
        """A room for each group."""
        return [Room(self._slabs, len(group)) for group in items.values]

    def finish(self, program: Program, items: Items, rooms: list[Room], parts: list[list[Outcome]]) -> Outcome:
        """Run `steps` on the groups, whose members have been through `inner` in `parts`."""
        reports, groups = [], []
        for room, outcomes in zip(rooms, parts):
            reports += [report for outcome in outcomes for report in outcome.reports]
            if any(outcome.origins is not None for outcome in outcomes):
                break
            groups.append(Group(Items.join([outcome.items for outcome in outcomes]), room))
        outcome = self.steps(program, program.steps, items[: len(groups)].holding(groups))
        outcome.reports[:0] = reports
        return outcome

    def steps(
        self, program: Program, steps: Sequence[Step], items: Items, room: Room | None = None, start: int = 0
    ) -> Outcome:
        """Run `steps`, each on all the items. After a fault that is not skipped, only those before it go on."""
        outcome = Outcome(items)
        for step in steps:
            if not outcome.items:
                break
            items, stage, began = outcome.items, self._stages[step.stage], time.perf_counter()
            work = Work(spread(items.seeds, step.salt), items.labels, program.limits, room, start)
            values, faults = self._apply(stage, items.values, work, step.skips, program.reader)
            if faults or stage.many:
                _rearrange(outcome, values, faults, stage.many)
                room = None
            else:
                outcome.items = items.holding(values)
            outcome.reports.append(Report(step.stage, len(items), time.perf_counter() - began, faults))
        return outcome

    def _apply(
        self, stage: Any, values: Any, work: Work, skips: bool, reader: tuple[int, int]
    ) -> tuple[list[Any], list[Fault]]:
        """The results up to the first fault that is not skipped, with None for each fault."""
        values = as_list(values)
        if not stage.runs_user_code:
            try:
                with Busy(stage, lambda: work.labels):
                    return stage.apply_all(values, work), []
            except Exception:
                pass  # The loop below finds the sample.
        results, faults, apply = [], [], stage.apply
        scope = Scope(self._seeds_globals and stage.runs_user_code and stage.seeded, work.limits, reader)
        with scope.entered(), Busy(stage, lambda: [scope.label]):
            for value, seed, scope.label in zip(values, work.seeds.tolist(), work.labels):
                scope.reseed(seed)
                try:
                    results.append(apply(value))
                except Exception as error:
                    faults.append(Fault(len(results), scope.label, error))
                    results.append(None)
                    if not skips or is_fatal(error):
                        break
        return results, faults


def _rearrange(outcome: Outcome, results: list[Any], faults: list[Fault], many: bool) -> None:
    """Give `outcome` the results of a step that did not make one of each."""
    lists = results if many else [[result] for result in results]
    for fault in faults:
        lists[fault.number] = []
    counts = np.fromiter(map(len, lists), np.int64, len(lists))
    origins = np.repeat(np.arange(len(lists)), counts)
    items = outcome.items.pick(origins).holding([value for values in lists for value in values])
    repeats = np.arange(len(origins)) - (np.cumsum(counts) - counts)[origins]
    if repeats.any():
        items.seeds = np.where(repeats > 0, spread(items.seeds, -1 - repeats), items.seeds)
    outcome.items, outcome.origins = items, origins if outcome.origins is None else outcome.origins[origins]
