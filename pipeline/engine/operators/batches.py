"""Forms the groups that become batches."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import chain, repeat

import numpy as np

from shardline.engine.operators.base import Input, Operator, Stream
from shardline.engine.operators.reader import Reader
from shardline.engine.ordering.dealing import ENDLESS, Steps, plan_steps
from shardline.engine.ordering.spans import Spans, union
from shardline.engine.planning.plan import Node
from shardline.engine.planning.promises import POSITION
from shardline.engine.running.chunks import Chunk, Chunks, Mark, Position
from shardline.stages.base.credits import source_of
from shardline.stages.base.items import Items, as_list, duplicate, repeat_of

_SMALL_BATCHES = 256


class Groups(Operator):
    """A position is [upstream's, groups given]."""

    def __init__(self, node: Node, reader: Reader, upstream: Input) -> None:
        super().__init__(node, reader)
        self._input, self._stage, self._steps = upstream, node.stage, None
        samples, span = upstream(reader.alone()), None
        if samples.total is not None:
            self._steps = self._plan(samples.total, reader.lane_index)
            # Only the ranks that got one of the last samples can have one batch more.
            longer = samples.total % reader.lanes
            first, last = (self._plan(samples.total, index).length for index in (0, reader.lanes - 1))
            self.total = min(longer * first + (reader.lanes - longer) * last, ENDLESS)
        if reader.workers > 1 and self._steps and samples.length is not None:
            self._steps, span = _deal(self._steps, samples.length, reader)
        self.upstream = upstream(reader._replace(span=span)) if reader.workers > 1 else samples
        self.countable, self.count = self.upstream.countable, self._steps.length if self._steps else None

    def _plan(self, samples: int, index: int) -> Steps:
        stage, reader = self._stage, self.reader
        return plan_steps(
            samples, int(stage.size), index, reader.lanes, reader.layout.lanes, stage.drop_last, stage.pad
        )

    def seek(self, taken: int) -> Position:
        return [self._samples(taken), taken]

    def _samples(self, groups: int) -> int:
        return self._steps.samples(groups) if self._steps else 0

    def mark_delivered(self, taken: Spans) -> None:
        edges = np.array(list(map(self._samples, taken.ravel().tolist())), int)
        self.upstream.mark_delivered(union([edges.reshape(-1, 2)]))

    def inputs_at(self, at: Position) -> list[tuple[Operator, Position]]:
        return [(self.upstream, at and at[0])]

    def _sizes(self, given: int) -> Iterator[int]:
        if (steps := self._steps) is None:
            return repeat(self._stage.size)
        return chain(repeat(steps.size, steps.full - given), steps.tail[max(given - steps.full, 0) :])

    def chunks(self, at: Position) -> Chunks:
        position, given = at or (None, 0)
        identified = not self.reader.plan.root.promises.holds(POSITION)  # Otherwise no position has a check.
        groups: list[Items] = []
        marks: list[Mark] = []
        with self.upstream.open(position) as stream:
            for size in self._sizes(given):
                # Small batches travel together, but none waits for samples that are not there yet.
                if groups and (stream.buffered < size or len(groups) * size >= _SMALL_BATCHES):
                    yield Chunk(Items.grouping(groups, identified), partial(_after, marks, given))
                    given, groups, marks = given + len(groups), [], []
                if (group := self._take(stream, size)) is None:
                    break
                groups.append(group)
                marks.append(stream.mark)
                del group
            yield Chunk(Items.grouping(groups, identified), partial(_after, marks, given))
            if self._steps and not self._stage.drop_last:
                stream.ready()  # Lets the earlier stages finish, and raise what they find at their end.

    def _take(self, stream: Stream, size: int) -> Items | None:
        group, stage, reader = stream.take(size), self._stage, self.reader
        while self.node.inputs[0].keeps_turns and group.holes():  # A lane that has ended leaves its places empty.
            if group := Chunk(group).without_holes().items:
                break
            group = stream.take(0 if stage.drop_last else size)
        if len(group) == stage.size:
            return group
        if stage.drop_last or (size and not group):
            return None
        if not stage.pad:
            return group
        source = group
        if not group:  # This rank has no sample left, so it repeats the epoch's first.
            whole = reader.alone() if reader.carry is None else reader.afresh()
            with self._input(whole._replace(lane=whole.rotation % whole.lanes)).open() as first:
                source = first.take(1)
        padding = source.pick(np.arange(stage.size - len(group)) % len(source))
        # Later stages may change a sample in place, so each repeat is a copy.
        values = list(map(duplicate, as_list(padding.values)))
        labels = list(map(repeat_of, as_list(padding.labels)))
        return Items.join([group, Items(values, padding.seeds, labels, None, [~source_of(c) for c in padding.credits])])


def _after(marks: list[Mark], given: int, taken: int) -> Position:
    return [marks[taken - 1](), given + taken]


def _deal(steps: Steps, samples: int, reader: Reader) -> tuple[Steps, tuple[int, int]]:
    """A DataLoader worker's whole batches, and the span of the rank's samples that fills them."""
    # Only the epoch's last batches can be short. The workers that get them take their samples from the end of the
    # rank's share, so that every other worker's span begins at a multiple of the batch size.
    order = [(steps.length + later) % reader.workers for later in range(reader.workers)]
    dealt = [steps.every(index, reader.workers) for index in order[: order.index(reader.worker_index) + 1]]
    stop = sum(each.samples(each.length) for each in dealt)
    start = stop - dealt[-1].samples(dealt[-1].length)
    return dealt[-1], (start, samples if len(dealt) == reader.workers else stop)
