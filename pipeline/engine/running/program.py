"""Fused per-sample stages, and how they run on some items, in whichever thread or process."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from math import inf
from typing import Any, NamedTuple

import numpy as np

from shardline.engine.running.applying import apply_apart, apply_around, without_holes
from shardline.engine.running.faults import Fault
from shardline.engine.running.flows import SHORT_ITEMS, Elsewhere, Flow, Piece, Place, begun
from shardline.engine.running.watchdog import Busy
from shardline.sources.errors import DataError, is_fatal
from shardline.sources.hashing import Numbers, Seeds, spread
from shardline.sources.limits import Limits
from shardline.sources.storage.lending import Lenders
from shardline.sources.storage.turns import Turns
from shardline.stages.base.buffers import BatchBuffers, BufferPool, Group, Work
from shardline.stages.base.credits import divided, source_of
from shardline.stages.base.items import HOLE, Items, as_list
from shardline.stages.base.randomness import Scope
from shardline.stages.base.stage import parts
from shardline.stages.base.values import fingerprint, fingerprints, key_in, size_of
from shardline.stages.batch import Collate, gives_batches
from shardline.stages.samples import FlatMap, Select

TASK_BYTES = 16 << 20
"""About the most that one chunk of new values holds. Lanes and mixed sources share it."""
SLICE = 32
"""The most samples of a batch that go through the stages together, so that they stay in the cache."""
_QUICK_SECONDS = 30e-6  # Samples that take less are small, and many more fit.

Made = tuple[Numbers, Seeds]


class Call(NamedTuple):
    """A plan's `Step`, in the form that is sent to a worker."""

    number: int
    part: int
    seed_index: int
    skips: bool
    # Whether a sample that fails leaves a `HOLE`, and whether those that come in may be holes.
    leaves_holes: bool = False
    gets_holes: bool = False
    # Whether images that it decodes go straight into their batch.
    in_batch: bool = False


class Program(NamedTuple):
    """`calls` run on each item. If the items are groups, `member_calls` run on their members first.

    User code that has made `room` bytes stops there, and leaves the other items to another task. That task has
    their `origins` (for each, the number of the first task's item that it came from) and their part of `made`.
    With `unfinished`, the batches' images are left for `to_device` to normalise.

    A long generator gives a piece of up to `piece_items`, or with 0 all, and leaves its `flow` to another task.
    `place` says so of the last items that were `made`. At a resume, so many items of the first generator are `passed`
    over.

    With `waits`, samples wait for a server, so all of this one's groups are worked on at once.
    By `pass_number` a worker process knows that a new pass has begun.
    """

    calls: list[Call]
    member_calls: list[Call]
    limits: Limits
    reader: tuple[int, int]
    room: int
    unfinished: bool = False
    origins: Numbers | None = None
    made: Made | None = None
    place: Place | None = None
    flow: Flow | Elsewhere | None = None
    piece_items: int = SHORT_ITEMS
    passed: int = 0
    waits: bool = False
    lenders: Lenders | None = None
    pass_number: int = 0


class Report(NamedTuple):
    """How one call went on some items, and whether it `waited` for a server."""

    call: Call
    given: int
    seconds: float
    faults: list[Fault]
    waited: bool = False


class Fetch(NamedTuple):
    """How it went to fetch so many samples from their places in the source with this `number`."""

    number: int
    leaves_holes: bool
    given: int
    seconds: float
    errors: list[tuple[int, DataError]]


class Rest(NamedTuple):
    """Items that have yet to go through the calls from number `call` on, and the input that each came from."""

    call: int
    items: Items
    origins: Numbers
    made: Made | None = None
    place: Place | None = None
    flow: Flow | Elsewhere | None = None


@dataclass
class Outcome:
    """What came of some items. `origins` has each result's input, or is None if they match one to one.

    `made` has the origins and the ids of all that an expanding call made, though a later fault may cut the items short.
    `traffic` is what lazy files have read in a worker process.
    """

    items: Items
    origins: Numbers | None = None
    made: Made | None = None
    place: Place | None = None
    reports: list[Report] = field(default_factory=list)
    rests: list[Rest] = field(default_factory=list)
    traffic: dict[str, Counter[str]] = field(default_factory=dict)
    fetches: list[Fetch] = field(default_factory=list)


class Runner:
    """Runs programs. `stages` is indexed by `Call.number`. Samples that wait for a server share `cores` turns."""

    def __init__(self, stages: Sequence[Any], buffers: BufferPool, seeds_globals: bool, cores: int = 1) -> None:
        self.turns = Turns(cores)
        self._stages, self._buffers, self._seeds_globals = stages, buffers, seeds_globals
        self._parts, self._slice = cache(lambda number: parts(stages[number])), SLICE
        self._grouped = cache(lambda number: gives_batches(stages[: number + 1]))

    def run(self, program: Program, items: Items) -> Outcome:
        """Do all the work on `items`."""
        if not program.member_calls:
            return self.calls(program, program.calls, items, program.origins)
        buffers, slices, room = self.buffers(program, items), list[list[Outcome]](), program.room
        if program.waits:
            return self.finish(program, items, buffers, [[each] for each in self._abreast(program, items, buffers)])
        for group, own in zip(items.values, buffers):
            room -= sum(outcome.items.nbytes for outcome in slices[-1]) if slices else 0
            if room < 0:
                break
            slices.append(list(self._in_slices(program, group, own)))
        return self.finish(program, items, buffers, slices)

    def _abreast(self, program: Program, items: Items, buffers: list[BatchBuffers]) -> list[Outcome]:
        """Take all the groups' members through one call after another, so that they can wait for a server together."""
        outcomes = [Outcome(group, None, program.made, program.place) for group in items.values]
        for index, call in enumerate(program.member_calls):
            stage, began = self._parts(call.number)[call.part], time.perf_counter()
            live = [pair for pair in zip(outcomes, buffers) if pair[0].items]
            jobs = [partial(self._call, program, index, call, outcome, own, 0) for outcome, own in live]
            if not stage.runs_user_code and any(stage.waits_on(as_list(each.items.values)) for each, _ in live):  # type: ignore[attr-defined]
                self.turns.each(lambda job: job(), jobs)
                for outcome, _ in live:  # Each has counted the time of all.
                    outcome.reports[-1] = outcome.reports[-1]._replace(
                        seconds=(time.perf_counter() - began) / len(live)
                    )
            else:
                for job in jobs:
                    job()
        return outcomes

    def _in_slices(self, program: Program, group: Items, buffers: BatchBuffers) -> Iterator[Outcome]:
        start = 0
        while start < len(group):
            some, began = group[start : start + self._slice], time.perf_counter()
            yield self.calls(program, program.member_calls, some, None, buffers, start)
            start, quick = start + len(some), time.perf_counter() - began < len(some) * _QUICK_SECONDS
            self._slice = 8 * SLICE if quick else SLICE

    def buffers(self, program: Program, items: Items) -> list[BatchBuffers]:
        """The buffers of each group."""
        return [BatchBuffers(self._buffers, len(group), program.unfinished) for group in items.values]

    def finish(
        self, program: Program, items: Items, buffers: list[BatchBuffers], slices: list[list[Outcome]]
    ) -> Outcome:
        """Run the calls on the groups, whose members have been through theirs in `slices`."""
        reports, groups = list[Report](), {}
        for number, (own, outcomes) in enumerate(zip(buffers, slices)):
            reports += (latest := [report for outcome in outcomes for report in outcome.reports])
            if any(report.faults and not report.call.skips for report in latest):
                break
            if members := Items.join([outcome.items for outcome in outcomes]):
                groups[number] = Group(members, own)
        kept, origins = np.array(list(groups), np.int64), _origins(items, program.origins)
        outcome = self.calls(program, program.calls, items.pick(kept).holding(list(groups.values())), origins[kept])
        outcome.reports[:0] = reports
        if len(slices) < len(items) and not any(report.faults and not report.call.skips for report in outcome.reports):
            outcome.rests.insert(0, Rest(0, items[len(slices) :], origins[len(slices) :]))
        return outcome

    def calls(
        self,
        program: Program,
        calls: Sequence[Call],
        items: Items,
        origins: Numbers | None,
        buffers: BatchBuffers | None = None,
        start: int = 0,
    ) -> Outcome:
        """Run `calls`, each on all the items. After a fault that is not skipped, only those before it go on."""
        outcome = Outcome(items, origins, program.made, program.place)
        for index, call in enumerate(calls):
            if outcome.items:
                self._call(program, index, call, outcome, buffers, start)
        return outcome

    def _call(
        self, program: Program, index: int, call: Call, outcome: Outcome, buffers: BatchBuffers | None, start: int
    ) -> None:
        """Take `outcome` through one more call."""
        items, stage, began = outcome.items, self._parts(call.number)[call.part], time.perf_counter()
        # Once items have been dropped or added, they no longer match the rows of their batch.
        seeds, own = (
            spread(items.seeds, call.seed_index),
            buffers if call.in_batch and outcome.origins is None else None,
        )
        work = Work(seeds, items.labels, program.limits, own, start, call.number)
        if waits := not stage.runs_user_code and stage.waits_on(as_list(items.values)):  # type: ignore[attr-defined]
            with Busy(self._stages[call.number], lambda: work.labels):
                values, faults = apply_apart(self.turns, stage, as_list(items.values), work, call.skips)
        else:
            values, faults = self._apply(program, call, stage, outcome, work)
        if len(values) < len(items):
            done, origins = len(values), _origins(items, outcome.origins)
            if not faults or (call.skips and not is_fatal(faults[-1].error)):
                made = outcome.made and (outcome.made[0][done:], outcome.made[1][done:])
                outcome.rests.append(Rest(index, items[done:], origins[done:], made, outcome.place))
            outcome.items, outcome.origins = items[:done], origins[:done]
        if faults and not call.skips:
            outcome.rests.clear()  # They lie beyond the fault.
        if values and isinstance(piece := values[-1], Piece):
            origins = _origins(outcome.items, outcome.origins)[-1:]
            outcome.place = Place(int(origins[0]), piece.before, piece.rest is None)
            outcome.rests += [Rest(index, outcome.items[-1:], origins, flow=piece.rest)] * bool(piece.rest)
        if stage.many or (faults and not (call.skips and call.leaves_holes)):  # type: ignore[attr-defined]
            _rearrange(outcome, values, faults, stage)
        else:
            outcome.items = outcome.items.holding(values)
        outcome.reports.append(Report(call, len(values), time.perf_counter() - began, faults, waits))

    def _apply(
        self, program: Program, call: Call, stage: Any, given: Outcome, work: Work
    ) -> tuple[list[Any], list[Fault]]:
        """The results, with `HOLE` for each fault, up to the first that is not skipped or until there is no room."""
        values, origins, owner = as_list(given.items.values), given.origins, self._stages[call.number]
        if call.gets_holes and isinstance(stage, Collate):
            values = list(map(without_holes, values))
        holes = [number for number, value in enumerate(values) if value is HOLE] if call.gets_holes else []
        if not stage.runs_user_code:
            try:
                with Busy(owner, lambda: work.labels):
                    return apply_around(holes, stage, values, work, call.skips)
            except Exception:
                pass  # The loop below finds the sample.
        results, faults = list[Any](), []
        # A batch is one piece of work, however large.
        room, weighs = program.room, not program.member_calls and len(values) > 1
        scope = Scope(self._seeds_globals and stage.runs_user_code and stage.seeded, work.limits, program.reader)
        scope.grouped, scope.lenders, flow = self._grouped(call.number), program.lenders, None
        if streams := type(stage) is FlatMap:
            flow = program.flow.flow() if isinstance(program.flow, Elsewhere) else program.flow
            scope, passed = flow.scope if flow else scope, program.flow.given if program.flow else program.passed

            def take(value: Any) -> list[Any]:
                own = flow or begun(stage.results(value), scope, passed * (not results))
                return (
                    own.take(*((program.piece_items, program.room) if program.piece_items else (inf, inf)))
                    if isinstance(own, Flow)
                    else own
                )

        apply = take if streams else stage.apply
        with scope.entered(again=streams), Busy(owner, lambda: [scope.label]):
            for value, seed, scope.label in zip(values, work.seeds.tolist(), work.labels):
                if room < 0 and (origins is None or origins[len(results)] != origins[len(results) - 1]):
                    break
                if holes and value is HOLE:
                    results.append([] if stage.many else HOLE)
                    continue
                if flow is None:
                    scope.reseed(seed)
                scope.item = value
                try:
                    results.append(result := apply(value))
                    room -= weighs and result is not value and size_of(result)
                    if streams and isinstance(result, Piece):  # The next items wait, and it keeps the scope.
                        break
                except Exception as error:
                    faults.append(Fault(len(results), scope.label, error))
                    results.append(HOLE)
                    if not call.skips or is_fatal(error):
                        break
        return results, faults


def _is_passed_on(made: Any, item: Any) -> bool:
    """Whether it is the item itself, or the copy that is made of a generator's dict."""
    if type(made) is dict and type(item) is dict and made is not item and made.keys() == item.keys():
        return all(made[name] is value for name, value in item.items())
    return made is item


def _origins(items: Items, origins: Numbers | None) -> Numbers:
    return np.arange(len(items)) if origins is None else origins


def _rearrange(outcome: Outcome, results: list[Any], faults: list[Fault], stage: Any) -> None:
    """Give `outcome` the results of a stage that did not make one of each."""
    lists = results if stage.many else [[result] for result in results]
    for fault in faults:
        lists[fault.number] = []
    counts = np.fromiter(map(len, lists), np.int64, len(lists))
    origins = np.repeat(np.arange(len(lists)), counts)
    items = outcome.items.pick(origins).holding([value for values in lists for value in values])
    if stage.many and not isinstance(stage, Select):
        repeats = np.arange(len(origins)) - (np.cumsum(counts) - counts)[origins]
        piece: Piece | None = lists[-1] if lists and isinstance(lists[-1], Piece) else None
        lists = lists[: len(lists) - (piece is not None)]
        own, sizes = len(origins) - len(piece or ()), counts[origins]
        repeats[own:], sizes[own:] = repeats[own:] + (piece.before if piece else 0), 0
        ids = spread(spread(items.ids, sizes), repeats)
        if stage.runs_user_code:
            given = zip(lists, as_list(outcome.items.values))
            marks = [
                mark
                for made, item in given
                for mark in fingerprints([None if _is_passed_on(m, item) else m for m in made])
            ]
        else:
            marks = [0 if (key := key_in(value)) is None else fingerprint(key) for value in items.values]
        marks += piece.marks.tolist() if piece else []
        if counts.max(initial=0) > 1 or piece:
            credits = zip(as_list(outcome.items.credits), counts.tolist())
            items.own_credits = [part for credit, count in credits for part in divided(credit, count)]
            if piece and piece.before:  # Its first piece has had the credit.
                items.own_credits[own] = ~source_of(items.own_credits[own])
        items.own_ids = spread(ids, np.array(marks, np.uint64))
        items.seeds = np.where(repeats > 0, spread(items.seeds, -1 - repeats), items.seeds)
    outcome.items, outcome.origins = items, origins if outcome.origins is None else outcome.origins[origins]
    outcome.made = (outcome.origins, items.ids) if stage.many else outcome.made
