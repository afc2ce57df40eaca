"""Fused per-sample work: chunks go to an executor as tasks, and their results come back in order."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from math import ceil
from typing import Any, NamedTuple

import numpy as np

from shardline.engine.operators.base import OPEN_ENDED, Input, Operator, Stream, as_check, leave
from shardline.engine.operators.reader import Reader
from shardline.engine.ordering.carry import Leftovers
from shardline.engine.planning.plan import Node
from shardline.engine.running.chunks import After, Chunk, Chunks, Position, held, holding
from shardline.engine.running.executors import Task
from shardline.engine.running.faults import settle
from shardline.engine.running.flows import SHORT_ITEMS, Place
from shardline.engine.running.program import TASK_BYTES, Call, Outcome, Program
from shardline.sources.hashing import Numbers, Seeds
from shardline.sources.storage.lazy import is_storage_fault
from shardline.sources.storage.turns import IN_FLIGHT
from shardline.stages.base.items import Items, as_list
from shardline.stages.base.stage import Part
from shardline.stages.samples import FlatMap

_MOST_ITEMS, _MANY_HELD = 1024, 100_000
_TASKS_PER_WORKER = 4
_LONGEST_GATHERING = 0.1  # Seconds for which a task may wait to be filled, as from a tiny source's cycles.
# What a pipeline's tasks may hold beside the batches that `prefetch` asks for, once every worker has one.
_POOL_BYTES = 256 << 20
# What the results of one task may hold if its samples wait for a server, which they do together.
_WAITING_BYTES = 128 << 20


class _Running(NamedTuple):
    """A task over `size` items of `nbytes`. If it is the rest of another, that one's `error` follows it."""

    task: Task
    program: Program
    after: After
    size: int
    nbytes: int
    error: BaseException | None


class Samples(Operator):
    """A position is upstream's, unless a step can make several items of one.

    It is then [upstream's before the open item, the items given of it], and if one is open, a check of those and
    what `holding` adds. Of a long generator, `OPEN_ENDED` items are held, and the check is of those that were given.
    """

    def __init__(self, node: Node, reader: Reader, upstream: Input) -> None:
        super().__init__(node, reader, upstream(reader), node.keeps_count)
        self._size, self._item_bytes, self._waits = 1, 0.0, False

    def inputs_at(self, at: Position) -> list[tuple[Operator, Position]]:
        return [(self.upstream, at[0] if at and self.node.expands else at)]

    def leave(self, at: Position, left: Leftovers) -> None:
        if not (at and self.node.expands and at[1]):
            return super().leave(at, left)
        at, count, beyond = held(at)
        self.leave_held([*at, count], count, left)
        return leave(self.upstream, beyond, left)

    def held_at(self, at: Position) -> Items:
        with self.open(at[:-1]) as stream:
            return stream.take(at[-1])

    def pieces_held_at(self, at: Position) -> Iterator[Items]:
        if at[-1] != OPEN_ENDED:
            yield self.held_at(at)
            return
        with closing(self.chunks(at[:-1], only_open=True)) as chunks:
            yield from (chunk.items for chunk in chunks)

    def chunks(self, at: Position, only_open: bool = False) -> Chunks:
        expands = self.node.expands
        position, given, *saved = held(at)[0] if at and expands else (at, 0)
        with self.upstream.open(position) as stream:
            for after, count, outcome, error in self._outcomes(stream, given, only_open):
                items, origins, made = outcome.items, outcome.origins, outcome.made if expands else None
                place = outcome.place
                resumes_flow = bool(given and place and place.origin == 0)
                given -= place.before if place and resumes_flow else 0
                if not items:
                    chunk = Chunk.empty(count)
                elif origins is None:
                    chunk = Chunk(items, after)
                elif made:
                    chunk = Chunk(items[given:], partial(_after_part, after, *made, place, given))
                else:
                    chunk = Chunk(items, partial(_after, after, origins))
                if saved and (items or not error):
                    found = made and (_mark(made[1], given - 1) if resumes_flow else _check(*made, 0))
                    if saved.pop() != found:
                        break
                yield chunk
                if error is not None:
                    raise error
                given = 0
                del items, outcome, chunk
            else:
                if not saved:
                    return
        raise self.changed("what was made of the item that was open")

    def _outcomes(
        self, stream: Stream, given: int, only_one: bool
    ) -> Iterator[tuple[After, int, Outcome, BaseException | None]]:
        """For each task: its positions, its size, its outcome, and the error to raise after its items."""
        node, reader, place = self.node, self.reader, self.node.placement
        steps = (*node.member_steps, *node.steps)
        calls = [
            Call(s.number, s.part, s.seed_index, s.on_error != "raise", s.leaves_holes, s.gets_holes or node.has_absent)
            for s in steps
        ]
        members, room = len(node.member_steps), max(int(TASK_BYTES * place.share), 1 << 20)
        member_calls = [call._replace(in_batch=n >= node.first_in_batch) for n, call in enumerate(calls[:members])]
        who = (reader.number, reader.readers)
        program = Program(calls[members:], member_calls, place.limits, who, room, node.leaves_unfinished)
        executor, running = reader.runtime.executors.get(node, reader.plan), deque[_Running]()
        # Generators that take turns would garble a file that they share, so that is left to the user to allow.
        wish = next((step.work.stream for step in steps if isinstance(step.work, FlatMap)), None)
        streams = not executor.size and place.share == 1 if wish is None else wish
        program = program._replace(piece_items=streams * SHORT_ITEMS * (8 if executor.size else 1))
        if any(step.work.runs_user_code for step in steps):
            program = program._replace(lenders=reader.runtime.lenders())
        meter, seconds = reader.runtime.meters[node.number], max(step.work.task_seconds for step in steps)
        # A live source must not be asked for items before they are wanted.
        may_gather = executor.size > 0 or not node.promises.live_source
        gathers = may_gather and any(step.work.gathers for step in steps)
        items = place.demand * place.parallel.prefetch if place.parallel else 0
        least, error, ended, under_way = max(ceil(executor.size * place.share), 1), None, False, 0
        is_first, waiting_room = True, max(room, int(_WAITING_BYTES * place.share))
        while True:
            if self._waits != program.waits:
                program = program._replace(waits=self._waits, room=waiting_room if self._waits else room)
            added, most = 0, place.share * (items + _POOL_BYTES / max(self._item_bytes, 1))
            if (allowed := executor.most_items(program)) is not None:
                least, most = 1, place.share * allowed
            # Whole batches are large, and are work enough; single samples must cover a training step.
            tasks = executor.batches_ahead() if members else _TASKS_PER_WORKER * executor.size * place.share
            while not ended and (
                len(running) < least or ((len(running) < tasks or under_way < items) and under_way < most)
            ):
                if program.waits and not self._waits and len(running) >= least:
                    break  # Until one is done, tasks are too small to hide a server's delay.
                if added >= 2 and running[0].task.outcome:
                    break
                start = time.perf_counter()
                chunk, error = stream.gather(1 if given else self._size, gathers or (may_gather and self._waits))
                if chunk:
                    if gathers and (waited := time.perf_counter() - start) > _LONGEST_GATHERING:
                        self._size = max(int(len(chunk.items) * _LONGEST_GATHERING / waited / 2), 1)
                    size, nbytes = len(chunk.items), chunk.items.nbytes
                    if is_first and members and _waits_on(steps[0].work, chunk.items.values[0]):
                        program = program._replace(waits=True, room=waiting_room)
                    is_first = False
                    self._item_bytes = max(self._item_bytes, nbytes / size)
                    # The last item that was given is made again, for its check.
                    own, given = program._replace(passed=given - 1) if given else program, 0
                    running.append(_Running(executor.submit(own, chunk.items), own, chunk.after, size, nbytes, None))
                    added, under_way = added + 1, under_way + size
                ended = not chunk or error is not None or only_one
                del chunk
            if not running:
                break
            first, start = running.popleft(), time.perf_counter()
            outcome, under_way, first.task.outcome = executor.result(first.task), under_way - first.size, None
            waited = (time.perf_counter() - start) * bool(executor.size)
            meter.blocked += waited - self._share_wait(outcome, waited)
            fault = self._account(outcome) or self._account_fetches(outcome) or first.error
            if outcome.place and wish is not False and len(outcome.items) > _MANY_HELD:
                reader.runtime.warn_once(
                    f"A generator of flat_map gave over {_MANY_HELD:,} items, which were all held at once. If its "
                    "calls share no file, pass stream=True, and yield outside torch.no_grad() and autocast."
                )
            for rest in outcome.rests:  # The task ran out of room. What it left comes next.
                calls = first.program.calls[rest.call :]
                part = first.program._replace(
                    calls=calls, origins=rest.origins, made=rest.made, place=rest.place, flow=rest.flow, passed=0
                )
                task, size = executor.submit(part, rest.items), len(rest.items)
                running.appendleft(_Running(task, part, first.after, size, rest.items.nbytes, fault))
                under_way, fault = under_way + size, None
            self._resize(outcome, first, seconds, room)
            yield first.after, first.size, outcome, fault
            del outcome
        if error is not None:
            raise error

    def _resize(self, outcome: Outcome, done: _Running, seconds: float, room: int) -> None:
        """Size the next tasks by the time and the memory that this one's items took."""
        count = max(done.size - sum(len(rest.items) for rest in outcome.rests), 1)
        self._item_bytes = max(done.nbytes / done.size, outcome.items.nbytes / count, self._item_bytes / 2)
        each = max(sum(report.seconds for report in outcome.reports) / count, 1e-9)
        # Many lanes or sources are read in turn, and each works a task or two ahead.
        most = min(max(_MOST_ITEMS * _TASKS_PER_WORKER * self.node.placement.share, _MOST_ITEMS / 16), _MOST_ITEMS)
        self._size = max(int(min(seconds / each, room / self._item_bytes, 2 * self._size, most)), 1)
        if waited := [report.given for report in outcome.reports if report.waited]:
            self._waits, share = True, self.node.placement.share
            calls = len({report.call for report in outcome.reports if report.waited})
            workers = 1 if self.node.pool == "caller" else self.reader.plan.workers
            samples = IN_FLIGHT * min(max(2 * share / workers, 1 / 4), 1)  # Many workers or lanes need fewer each.
            wanted = ceil(samples * count * calls / max(sum(waited), 1))
            # Small samples take less time to decode, so more must wait to keep the cores busy.
            wanted *= 2 if 4 * wanted * self._item_bytes <= _WAITING_BYTES * share else 1
            self._size = max(min(wanted, int(_WAITING_BYTES * share / self._item_bytes)), 1)

    def _share_wait(self, outcome: Outcome, waited: float) -> float:
        """Count a wait for a task against the sources that it fetched from, in proportion. Returns their part."""
        if not (fetching := sum(fetch.seconds for fetch in outcome.fetches)):
            return 0
        scale = min(waited / (fetching + sum(report.seconds for report in outcome.reports)), 1)
        for fetch in outcome.fetches:
            self.reader.runtime.meters[fetch.number].blocked += fetch.seconds * scale
        return fetching * scale

    def _account_fetches(self, outcome: Outcome) -> BaseException | None:
        """Like `_account`, for the samples that were sent as places."""
        for number, leaves_holes, given, seconds, errors in outcome.fetches:
            (meter := self.reader.runtime.meters[number]).add(0, seconds)
            if errors and not leaves_holes:
                return errors[0][1]
            settle(errors, given, "replace", meter)
        return None

    def _account(self, outcome: Outcome) -> BaseException | None:
        """Count the work and apply `on_error`. Returns what must be raised after the items."""
        steps = {(step.number, step.part): step for step in (*self.node.member_steps, *self.node.steps)}
        for call, given, seconds, faults, _ in outcome.reports:
            step, meter = steps[call[:2]], self.reader.runtime.meters[call.number]
            meter.add((given - len(faults)) * (not isinstance(step.work, Part) or step.work.counted), seconds)
            errors = [
                (fault.number, fault.explain(step.work, step.work.skippable and not call.skips)) for fault in faults
            ]
            try:
                if self.node.placement.on_error == "raise":  # As for any other read, the source's on_error decides.
                    settle([each for each in errors if is_storage_fault(each[1])] * call.skips, 0, "raise", meter)
                settle(errors, given, step.on_error, meter, step.part)
            except Exception as error:
                if call.skips:
                    raise  # The items have gone on past this fault, so none of them may be delivered.
                return error
        return None


def _after(after: After, origins: Numbers, taken: int) -> Position:
    return after(int(origins[taken - 1]) + 1)


def _after_part(after: After, origins: Numbers, ids: Seeds, place: Place | None, given: int, taken: int) -> Position:
    last = given + taken - 1
    origin = int(origins[last])
    if place and place.origin == origin and not (place.is_last and last + 1 == len(origins)):
        count = place.before + last + 1 - int(np.searchsorted(origins, origin))
        return holding([after(origin), count, _mark(ids, last)], OPEN_ENDED, after(origin + 1))
    if last + 1 == len(origins) or origins[last + 1] != origin:
        return [after(origin + 1), 0]
    start, stop = np.searchsorted(origins, [origin, origin + 1]).tolist()
    return holding([after(origin), last + 1 - start, _check(origins, ids, origin)], stop - last - 1, after(origin + 1))


def _mark(ids: Seeds, last: int) -> str:
    """The check of a long generator's items up to one. The id of each depends on all before it."""
    return as_check(ids[last] if 0 <= last < len(ids) else 0)


def _check(origins: Numbers, ids: Seeds, origin: int) -> str:
    """The check of all that was made of one item."""
    own = ids[origins == origin]
    return as_check(Items(own, own, own).digest())


def _waits_on(stage: Any, group: Any) -> bool:
    """Whether the members of a batch will wait for a server in their first stage."""
    return isinstance(group, Items) and not stage.runs_user_code and stage.waits_on(as_list(group.values))
