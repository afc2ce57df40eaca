"""Batching and unbatching."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, repeat
from typing import Any

import numpy as np

from shardline.sources.errors import UsageError
from shardline.stages.collate import Collator, marked, uncollate
from shardline.stages.core.context import Context
from shardline.stages.core.flow import Chunk, Chunks, Flow, Mark, Position, Stream
from shardline.stages.core.items import Items, Padding, as_list, key_of
from shardline.stages.core.stage import Upstream, check_count, check_function
from shardline.stages.planning.dealing import ENDLESS, Steps, plan_steps
from shardline.stages.planning.spans import Spans, union
from shardline.stages.work.apply import Apply
from shardline.stages.work.program import Group, Work
from shardline.stages.work.sample_stage import SampleStage

_SMALL_BATCHES = 256


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Collating(SampleStage):
    """The base of the stages that make batches: a flow forms groups, and this collates each in the pool."""

    collate: Callable[[list[Any]], Any] | None = None
    defaults: Mapping[str, Any] | None = None

    level = "rank"
    takes_span = False
    skippable = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_function("collate", self.collate or print)

    @property
    def runs_user_code(self) -> bool:
        return self.collate not in (None, list)

    def apply_all(self, values: list[Any], work: Work) -> list[Any]:
        return [self.batch(*group) if isinstance(group, Group) else self.batch(group, None) for group in values]

    def batch(self, members: Items, room: Any) -> Any:
        """The batch of one group."""
        samples = as_list(members.values)
        return self.collate(samples) if self.collate else Collator(members.labels, room, self.defaults).collate(samples)


@dataclass(frozen=True, eq=False, repr=False)
class Batch(Collating):
    """Collate each `size` items into a batch. See `Pipeline.batched`."""

    size: int
    drop_last: bool = field(default=False, kw_only=True)
    pad: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("The batch size", self.size)
        if self.drop_last and self.pad:
            raise UsageError("drop_last and pad are two ways to end an epoch. Choose one.")

    def signature(self) -> str:
        return "Batch"

    def setting(self) -> Any:
        return [int(self.size), bool(self.drop_last), bool(self.pad)]

    def with_setting(self, setting: Any) -> Batch:
        return replace(self, size=setting[0], drop_last=setting[1], pad=setting[2])

    def batch(self, members: Items, room: Any) -> Any:
        batch = super().batch(members, room)
        if not self.pad:
            return batch
        import torch

        return marked(batch, torch.tensor([isinstance(label, Padding) for label in members.labels]))

    def flow(self, upstream: Upstream, context: Context) -> Flow:
        context_of_samples = context.but(demand=context.demand * self.size)
        samples = upstream(context_of_samples.alone())
        steps, total = None, None
        if samples.total is not None:
            steps, total = (
                self._steps(samples.total, context.seat, context),
                self._total(samples.total, context),
            )
        if context.workers > 1:
            span = None
            if steps and samples.length is not None:
                steps, span = _deal(steps, samples.length, context)
            samples = upstream(context_of_samples.but(span=span))
        # Work that keeps the count can wait until the groups are formed, and then fills each batch in place.
        fused = isinstance(samples, Apply) and samples.keeps_count and not samples.inner
        if isinstance(samples, Apply) and fused and samples.context.parallel is context.parallel:
            source, inner = samples.upstream, samples.stages
        else:
            source, inner = samples, ()

        def first_sample() -> Items:
            flow = upstream(context_of_samples.alone().but(lane=context.turn % context.lanes))
            with (flow.upstream if inner and isinstance(flow, Apply) else flow).open() as stream:
                return stream.take(1)

        return Apply.after(_Groups(source, self, steps, total, first_sample), self, context, inner)

    def _steps(self, samples: int, seat: int, context: Context) -> Steps:
        lanes = context.layout.lanes
        return plan_steps(samples, int(self.size), seat, context.lanes, lanes, self.drop_last, self.pad)

    def _total(self, samples: int, context: Context) -> int:
        """The batches of all ranks. Only those that got one of the last samples can have one more."""
        longer = samples % context.lanes
        first, last = (self._steps(samples, seat, context).length for seat in (0, context.lanes - 1))
        return min(longer * first + (context.lanes - longer) * last, ENDLESS)


def _deal(steps: Steps, samples: int, context: Context) -> tuple[Steps, tuple[int, int]]:
    """A DataLoader worker's whole batches, and the span of the rank's samples that fills them."""
    # The hands with the epoch's last batches lie last, so that the others start on a batch's edge.
    seats = [(steps.length + later) % context.workers for later in range(context.workers)]
    hands = [steps.every(seat, context.workers) for seat in seats[: seats.index(context.worker_seat) + 1]]
    stop = sum(hand.samples(hand.length) for hand in hands)
    start = stop - hands[-1].samples(hands[-1].length)
    return hands[-1], (start, samples if len(hands) == context.workers else stop)


class _Groups(Flow):
    """Groups of `upstream`'s items. A position is [upstream's, groups given]."""

    def __init__(
        self,
        upstream: Flow,
        stage: Batch,
        steps: Steps | None,
        total: int | None,
        filler: Callable[[], Items],
    ) -> None:
        self._upstream, self._stage, self._steps, self._filler = upstream, stage, steps, filler
        self.countable, self.total = upstream.countable, total
        self.count = steps.length if steps else None

    def seek(self, taken: int) -> Position:
        return [self._samples(taken), taken]

    def _samples(self, groups: int) -> int:
        return self._steps.samples(groups) if self._steps else 0

    def retire(self, taken: Spans) -> None:
        self._upstream.retire(union([np.array(list(map(self._samples, taken.ravel().tolist())), int).reshape(-1, 2)]))

    def _sizes(self, given: int) -> Iterator[int]:
        if (steps := self._steps) is None:
            return repeat(self._stage.size)
        return chain(repeat(steps.size, steps.full - given), steps.tail[max(given - steps.full, 0) :])

    def chunks(self, at: Position) -> Chunks:
        position, given = at or (None, 0)
        groups: list[Items] = []
        marks: list[Mark] = []
        with self._upstream.open(position) as stream:
            for size in self._sizes(given):
                # Small batches travel together, but none waits for samples that are not there yet.
                if groups and (stream.buffered < size or len(groups) * size >= _SMALL_BATCHES):
                    yield Chunk(Items.grouping(groups), partial(_after, marks, given))
                    given, groups, marks = given + len(groups), [], []
                if (group := self._take(stream, size)) is None:
                    break
                groups.append(group)
                marks.append(stream.mark)
                del group
            if groups:
                yield Chunk(Items.grouping(groups), partial(_after, marks, given))
            if self._steps and not self._stage.drop_last:
                stream.ready()  # Lets the earlier stages finish, and raise what they find at their end.

    def _take(self, stream: Stream, size: int) -> Items | None:
        group, stage = stream.take(size), self._stage
        if len(group) == stage.size:
            return group
        if stage.drop_last or (size and not group):
            return None
        if not stage.pad:
            return group
        source = group or self._filler()
        padding = source.pick(np.arange(stage.size - len(group)) % len(source))
        # Later stages may change a sample in place, so each repeat is a copy.
        values = [copy.deepcopy(value) for value in as_list(padding.values)]
        labels = [Padding("the padding", key_of(label), label) for label in as_list(padding.labels)]
        return Items.join([group, Items(values, padding.seeds, labels)])


def _after(marks: list[Mark], given: int, taken: int) -> Position:
    return [marks[taken - 1](), given + taken]


@dataclass(frozen=True, eq=False, repr=False)
class Unbatch(SampleStage):
    """Split each batch into its samples. See `Pipeline.unbatched`."""

    many = True

    def apply_all(self, values: list[Any], work: Work) -> list[Any]:
        return [uncollate(batch) for batch in values]
