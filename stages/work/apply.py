"""The flow of fused per-sample stages: it hands chunks to a pool, or runs them itself, in order."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from shardline.sources.errors import ShardlineError
from shardline.sources.hashing import Numbers
from shardline.stages.core.context import Context
from shardline.stages.core.faults import OnError, handle
from shardline.stages.core.flow import Chunk, Chunks, Flow, Passing, Position, Stream
from shardline.stages.planning.dealing import ENDLESS
from shardline.stages.work.program import Outcome, Program, Runner, Step

if TYPE_CHECKING:
    from shardline.stages.work.pools import Pool
    from shardline.stages.work.sample_stage import SampleStage

_MOST_ITEMS = 1024
_TASKS_PER_WORKER = 4
_LONGEST_DROUGHT, _WORRYING_DROUGHT = 1_000_000, 10_000

After = Callable[[int], Position]


class Bound(NamedTuple):
    """A per-sample stage with what its context says of it."""

    stage: SampleStage
    salt: int
    on_error: OnError


class Apply(Passing):
    """`stages` on each item of `upstream`. If those are groups, `inner` on their members first.

    If a stage can make several items of one, a position is [upstream's before that one, items given
    of it]; otherwise it is upstream's.
    """

    def __init__(self, upstream: Flow, context: Context, stages: tuple[Bound, ...], inner: tuple[Bound, ...]) -> None:
        super().__init__(upstream)
        self.context, self.stages, self.inner = context, stages, inner
        self._expands = any(bound.stage.many for bound in stages)
        self.keeps_count = not self._expands and all(bound.on_error == "raise" for bound in stages)
        if not self.keeps_count:
            self.like(Flow())
            if upstream.count == ENDLESS:
                self.count = self.total = ENDLESS
        self._size, self._task_seconds = 1, max(bound.stage.task_seconds for bound in (*inner, *stages))
        self._gathers = any(bound.stage.gathers for bound in stages)

    @staticmethod
    def after(upstream: Flow, stage: SampleStage, context: Context, inner: tuple[Bound, ...] = ()) -> Flow:
        """`stage` after `upstream`, fused with it if that is per-sample work too."""
        on_error = "raise" if context.strict or not stage.skippable else stage.on_error or context.on_error
        bound = Bound(stage, context.depth, on_error)
        if context.dry and on_error == "raise" and not stage.many:
            return upstream
        # What drops items after a filter gets its own flow, so that positions do not depend on `parallel`.
        if (
            isinstance(upstream, Apply)
            and upstream.context.parallel is context.parallel
            and not (upstream._expands and (stage.many or on_error != "raise"))
        ):
            return Apply(upstream.upstream, context, (*upstream.stages, bound), upstream.inner)
        return Apply(upstream, context, (bound,), inner)

    def chunks(self, at: Position) -> Chunks:
        context = self.context
        position, given = at if at and self._expands else (at, 0)
        steps, inner = (
            tuple(Step(context.runtime.number(stage), salt, on_error != "raise") for stage, salt, on_error in bounds)
            for bounds in (self.stages, self.inner)
        )
        program = Program(steps, inner, context.limits, (context.reader, context.readers))
        stages = [bound.stage for bound in (*self.inner, *self.stages)]
        pool = context.parallel and context.runtime.pools.get(context.parallel, stages)
        drought = 0
        with self.upstream.open(position) as stream:
            for after, count, outcome in self._pooled(stream, program, pool) if pool else self._inline(stream, program):
                error, items = self._account(outcome, count), outcome.items
                if self._expands and items and outcome.origins is not None:
                    yield Chunk(items[given:], partial(_after_part, after, outcome.origins, given))
                elif items:
                    yield Chunk(items, after if outcome.origins is None else partial(_after, after, outcome.origins))
                if error is not None:
                    raise error
                given, drought = 0, 0 if items else drought + count
                if drought >= _WORRYING_DROUGHT and self.count == ENDLESS:
                    said = "{} let none of {:,} samples in a row pass, and the source is endless."
                    if drought >= _LONGEST_DROUGHT:
                        raise ShardlineError(said.format(stages, drought))
                    context.runtime.say_once(said.format(stages, _WORRYING_DROUGHT))
                del items, outcome

    def _inline(self, stream: Stream, program: Program) -> Iterator[tuple[After, int, Outcome]]:
        runtime = self.context.runtime
        runner = Runner(runtime.stages, runtime.slabs, seeds_globals=True)
        while chunk := stream.pull(self._size):
            yield chunk.after, len(chunk.items), runner.run(program, chunk.items)

    def _pooled(self, stream: Stream, program: Program, pool: Pool) -> Iterator[tuple[After, int, Outcome]]:
        context = self.context
        running: deque[tuple[After, int, Future[Outcome]]] = deque()
        # Whole batches are large, and are work enough; single samples must cover a training step.
        least_tasks = pool.depth(program) if self.inner else _TASKS_PER_WORKER * pool.size
        least_items = context.demand * (context.parallel.prefetch if context.parallel else 1)
        meter, error, ended, held = context.runtime.meter(self.stages[-1].stage), None, False, 0
        while True:
            added = 0
            while not ended and (len(running) < least_tasks or held < least_items):
                if added >= 2 and running[0][2].done():
                    break
                chunk, error = self._task(stream)
                if chunk:
                    running.append((chunk.after, len(chunk.items), pool.submit(program, chunk.items)))
                    added, held = added + 1, held + len(chunk.items)
                ended = not chunk or error is not None
                del chunk
            if not running:
                break
            start = time.perf_counter()
            pool.wait(running[0][2])
            meter.blocked += time.perf_counter() - start
            held -= running[0][1]
            yield running[0][0], running[0][1], running.popleft()[2].result()
        if error is not None:
            raise error

    def _task(self, stream: Stream) -> tuple[Chunk | None, Exception | None]:
        """The items of the next task, if any are left, and the error that follows them."""
        chunks, missing, error = [], self._size, None
        try:
            while missing > 0 and (chunk := stream.pull(missing)):
                chunks.append(chunk)
                missing = missing - len(chunk.items) if self._gathers else 0
        except Exception as raised:
            error = raised
        return Chunk.join(chunks) if chunks else None, error

    def _account(self, outcome: Outcome, count: int) -> BaseException | None:
        """Count the work and apply `on_error`. Returns what must be raised after the items."""
        runtime = self.context.runtime
        seconds = sum(report.seconds for report in outcome.reports) / count
        self._size = max(min(int(self._task_seconds / max(seconds, 1e-9)), 2 * self._size, _MOST_ITEMS), 1)
        for report in outcome.reports:
            stage, meter, sound_from = runtime.stages[report.stage], runtime.meters[report.stage], 0
            meter.add(report.given - len(report.faults), report.seconds)
            for fault in report.faults:
                meter.streak *= fault.number == sound_from
                sound_from = fault.number + 1
                bound = next(bound for bound in (*self.inner, *self.stages) if bound.stage is stage)
                try:
                    handle(
                        fault.explain(stage, bound.stage.skippable and bound.on_error == "raise"),
                        bound.on_error,
                        meter,
                    )
                except Exception as error:
                    if bound.on_error != "raise":
                        raise  # The items have gone on past this fault, so none of them may be delivered.
                    return error
            meter.streak *= report.given == sound_from
        return None


def _after(after: After, origins: Numbers, taken: int) -> Position:
    return after(int(origins[taken - 1]) + 1)


def _after_part(after: After, origins: Numbers, given: int, taken: int) -> Position:
    last = given + taken - 1
    origin = int(origins[last])
    if last + 1 == len(origins) or origins[last + 1] != origin:
        return [after(origin + 1), 0]
    return [after(origin), last + 1 - int(np.searchsorted(origins, origin))]
