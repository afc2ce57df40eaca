"""Stages that set where an epoch ends: slicing, repeating, and a declared length."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from shardline.sources.errors import ShardlineError
from shardline.stages.core.context import Context
from shardline.stages.core.cut import Cut, passed_before
from shardline.stages.core.flow import Chunk, Chunks, Flow, Position
from shardline.stages.core.stage import PipelineStage, Upstream, check_count
from shardline.stages.planning.dealing import ENDLESS, share
from shardline.stages.planning.spans import Spans, within

# A reader can draw nothing from a tiny source many times over before the source is known to be empty.
_PATIENCE = 32


@dataclass(frozen=True, eq=False, repr=False)
class Slice(PipelineStage):
    """Keep items `start` up to `stop` of each rank, in steps. See `Pipeline.slice`."""

    start: int
    stop: int | None
    step: int = 1

    level = "rank"

    def __post_init__(self) -> None:
        check_count("The slice's start", self.start, 0)
        check_count("The slice's stop", 0 if self.stop is None else self.stop, 0)
        check_count("The slice's step", self.step)

    def signature(self) -> str:
        return repr(self)

    def flow(self, upstream: Upstream, context: Context) -> Flow:
        passed = passed_before(context)
        start, stop = (
            max(self.start - passed, 0),
            ENDLESS if self.stop is None else max(self.stop - passed, 0),
        )
        whole = Cut(upstream(context.alone()), context, start, stop, self.step)
        if context.workers == 1:
            return whole
        if whole.length is not None:
            return Cut(whole, context, *context.piece(whole.length))
        start, stop = (share(edge, context.worker_seat, context.workers) for edge in (start, stop))
        return Cut(upstream(context), context, start, stop, self.step)


@dataclass(frozen=True, eq=False, repr=False)
class Repeat(PipelineStage):
    """Go through the earlier stages `epochs` times, or for ever. See `Pipeline.repeat`."""

    epochs: int | None = None

    level = "lane"

    def __post_init__(self) -> None:
        check_count("epochs", 0 if self.epochs is None else self.epochs, 0)

    def signature(self) -> str:
        return repr(self)

    def flow(self, upstream: Upstream, context: Context) -> Flow:
        return Cycles(upstream, context, ENDLESS if self.epochs is None else self.epochs)


@dataclass(frozen=True, eq=False, repr=False)
class WithEpoch(PipelineStage):
    """Give exactly `length` items on each rank, cycling if need be. See `Pipeline.with_epoch`."""

    length: int

    level = "rank"
    takes_span = True

    def __post_init__(self) -> None:
        check_count("The epoch's length", self.length, 0)

    def signature(self) -> str:
        return repr(self)

    def flow(self, upstream: Upstream, context: Context) -> Flow:
        length = max(self.length - passed_before(context), 0)
        start, stop = context.piece(length)
        cycles = Cycles(upstream, context.but(span=None), ENDLESS)
        flow = Cut(cycles, context, 0, stop - start)
        if cycles.total != 0:
            flow.count, flow.total = stop - start, length * context.lanes
        return flow


@dataclass(frozen=True, eq=False, repr=False)
class WithLength(PipelineStage):
    """Declare `len()` without changing the items. See `Pipeline.with_length`."""

    length: int

    takes_span = True

    def __post_init__(self) -> None:
        check_count("The length", self.length, 0)

    def signature(self) -> None:
        return None

    def flow(self, upstream: Upstream, context: Context) -> Flow:
        return upstream(context)


class Cycles(Flow):
    """`upstream`, bound afresh `cycles` times. A position is [the cycle, upstream's].

    The cycles' items are dealt to the readers as one sequence, so readers never differ by more than one.
    """

    def __init__(self, upstream: Upstream, context: Context, cycles: int) -> None:
        self._upstream, self._context, self._cycles = upstream, context, cycles
        self._name = f"{context.name}:cycles"
        # Cycles that an earlier layout began have less left. All later ones are as long as each other.
        begun = max((max(records) for records in context.past.before(self._name, context.generation)), default=0)
        self._dealt, self._steady = [0], 1
        for cycle in range(begun + 1):
            flow = self._bind(cycle)
            if flow.total is None:
                self._dealt, self._steady = [0], 1
                self.count = self.total = ENDLESS if cycles >= ENDLESS else None
                return
            if cycle < begun:
                self._dealt.append(min(self._dealt[-1] + flow.total, ENDLESS))
            else:
                self._steady = flow.total
        if not self._steady:
            self._cycles = min(cycles, begun)
        self.total, self.countable = self._before(self._cycles), flow.countable
        self.count = context.share(self.total)

    def _before(self, cycle: int) -> int:
        """The items of all readers before a cycle. Where those are unknown, one for each cycle."""
        listed = min(cycle, len(self._dealt) - 1)
        steady = ENDLESS if cycle >= ENDLESS and self._steady else (cycle - listed) * self._steady
        return min(self._dealt[listed] + steady, ENDLESS)

    def _enter(self, cycle: int, context: Context) -> Context:
        outer, depth = self._context, len(self._context.path)
        return context.but(
            path=(*outer.path, outer.place, cycle, *context.path[depth + 2 :]),
            following=partial(self._advance, cycle) if cycle + 1 < self._cycles else None,
        )

    def _advance(self, cycle: int, inner: Context) -> Context:
        return self._enter(cycle + 1, inner).but(turn=inner.turn + self._before(cycle + 1) - self._before(cycle))

    def _bind(self, cycle: int) -> Flow:
        return self._upstream(self._enter(cycle, self._context).but(turn=self._context.turn + self._before(cycle)))

    def _mine_before(self, cycle: int) -> int:
        return self._context.share(self._before(cycle))

    def _cycle_of(self, number: int) -> int:
        return bisect_right(range(self._cycles + 1), number, key=self._mine_before) - 1

    def seek(self, taken: int) -> Position:
        cycle = self._cycle_of(taken)
        return [cycle, taken - self._mine_before(cycle)]

    def retire(self, taken: Spans) -> None:
        # Cycles that were begun earlier are retired by every reader, since this record replaces those.
        begun = max(self._cycle_of(int(taken[-1, 1]) - 1) + 1 if len(taken) else 0, len(self._dealt) - 1)
        self._context.past.add(self._name, self._context.generation, begun)
        for cycle in range(begun):
            self._bind(cycle).retire(within(taken, self._mine_before(cycle), self._mine_before(cycle + 1)))

    def chunks(self, at: Position) -> Chunks:
        cycle, position = at or (0, None)
        runtime, empty = self._context.runtime, 0
        skips = sum(meter.skips for meter in runtime.meters)
        readers = self._context.readers
        while cycle < self._cycles and empty <= (readers - 1) * _PATIENCE:
            empty += position is None and not self.countable
            with self._bind(cycle).open(position) as stream:
                while chunk := stream.pull():
                    empty = 0
                    yield Chunk(chunk.items, partial(_after, cycle, chunk.after))
            cycle, position = cycle + 1, None
            if not empty:
                skips = sum(meter.skips for meter in runtime.meters)
        if cycle < self._cycles and sum(meter.skips for meter in runtime.meters) > skips:
            last = next(meter.last_skip for meter in runtime.meters if meter.skips)
            raise ShardlineError(f"Every sample of a source that is to be repeated was skipped. One of them: {last}")


def _after(cycle: int, after: Callable[[int], Position], taken: int) -> Position:
    return [cycle, after(taken)]
