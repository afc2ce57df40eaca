"""Taking from several operators without weights: in turn, or one after another."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import numpy as np

from shardline.engine.operators.base import Input, Operator, carry_key
from shardline.engine.operators.reader import Reader
from shardline.engine.ordering.carry import Leftovers
from shardline.engine.ordering.dealing import ENDLESS, share, taken_in_turn
from shardline.engine.ordering.spans import Spans, measure, span, union, within
from shardline.engine.planning.plan import Node
from shardline.engine.running.chunks import END, After, Chunk, Chunks, Mark, Position
from shardline.sources.errors import UsageError
from shardline.stages.base.items import HOLE, Items


def in_turn(node: Node, reader: Reader, inputs: Sequence[Operator]) -> Operator:
    """One item from each input in turn, passing over those that have ended."""
    return inputs[0] if len(inputs) == 1 else _RoundRobin(node, reader, inputs)


class _RoundRobin(Operator):
    """A position is [whose turn it is, each input's position]."""

    def __init__(self, node: Node, reader: Reader, inputs: Sequence[Operator]) -> None:
        super().__init__(node, reader)
        self._inputs, self._counts = inputs, [each.count for each in inputs if each.count is not None]
        if len(self._counts) == len(inputs):
            self.count, self.total = min(sum(self._counts), ENDLESS), inputs[0].total
        self.countable = all(each.countable for each in inputs)

    def seek(self, taken: int) -> Position:
        before, now = taken_in_turn(self._counts, np.array([taken - 1, taken]))
        return [int(np.argmax(now - before)) + 1, now.tolist()]

    def mark_delivered(self, taken: Spans) -> None:
        given = taken_in_turn(self._counts, taken)
        for number, each in enumerate(self._inputs):
            each.mark_delivered(union([given[..., number]]))

    def inputs_at(self, at: Position) -> list[tuple[Operator, Position]]:
        return list(zip(self._inputs, at[1] if at else [None] * len(self._inputs)))

    def chunks(self, at: Position) -> Chunks:
        turn, positions = at or (0, [None] * len(self._inputs))
        with ExitStack() as stack:
            streams = [stack.enter_context(each.open(at)) for each, at in zip(self._inputs, positions)]
            live = [(turn + step) % len(streams) for step in range(len(streams))]
            while live := [number for number in live if streams[number].ready()]:
                rounds = min(streams[number].ready() for number in live)
                marks = [stream.mark for stream in streams]
                pulled = [chunk for number in live if (chunk := streams[number].pull(rounds))]
                items = Items.join([chunk.items for chunk in pulled])
                if len(live) > 1:
                    items = items.pick(np.arange(len(items)).reshape(len(live), rounds).T.ravel())
                yield Chunk(items, partial(_after, marks, live, [chunk.after for chunk in pulled]))


class _Rounds(_RoundRobin):
    """A lane that has ended keeps its turn, and gives a `HOLE`, so that a step has the same lanes on any world size."""

    def chunks(self, at: Position) -> Chunks:
        turn = at[0] if at else 0
        with ExitStack() as stack:
            streams = [stack.enter_context(each.open(position)) for each, position in self.inputs_at(at)]
            while (ready := [count for stream in streams[turn:] if (count := stream.ready())]) or turn:
                if self.node.whole_rounds and len(ready) < len(streams) - turn:
                    return
                rounds, marks = 1 if turn else min(ready), [stream.mark for stream in streams]
                holes = Items([HOLE] * rounds, np.zeros(rounds, np.uint64), [None] * rounds, None, np.full(rounds, -1))
                pulled = [stream.pull(rounds) or Chunk(holes, lambda _: END) for stream in streams[turn:]]
                items = Items.join([chunk.items for chunk in pulled])
                items = items.pick(np.arange(len(items)).reshape(len(pulled), rounds).T.ravel())
                yield Chunk(items, partial(_after_round, marks, turn, [chunk.after for chunk in pulled]))
                turn = 0


def _after_round(marks: list[Mark], turn: int, afters: list[After], taken: int) -> Position:
    return [(turn + taken) % len(marks), _after(marks, list(range(turn, len(marks))), afters, taken)[1]]


def _after(marks: list[Mark], live: list[int], afters: list[After], taken: int) -> Position:
    positions = [mark() for mark in marks]
    for index, (number, after) in enumerate(zip(live, afters)):
        positions[number] = after(share(taken, index, len(live)))
    return [live[taken % len(live)], positions]


@dataclass
class _Delivery:
    """What one rank of an earlier layout took from its lanes, until it is traced to the sources."""

    rank: Lanes
    taken: Spans
    traced: bool = False


class Lanes(Operator):
    """A rank's lanes, merged. Lane l belongs to rank l mod the world size, and a rank takes from its lanes in turn.

    So after any whole number of rounds, all ranks together have taken the same samples on any world size.
    """

    def __init__(self, node: Node, reader: Reader, lane: Input) -> None:
        super().__init__(node, reader, _merged(node, reader, lane))
        self._offset, self._goes_on, earlier = 0, False, reader.history.before(self._key)
        if not earlier or earlier[-1][0].traced:
            return
        if reader.carry and carry_key(node, reader) in reader.carry.facts:
            self._goes_on = True  # The leftovers were counted in lanes that had gone on.
        elif not reader.carry and self._continues(earlier[-1]):
            self._goes_on = True
            self._offset = sum(measure(delivery.taken) for delivery in earlier[-1]) // reader.lanes
            if self.length is not None and self.total is not None:
                self.count, self.total = self.length - self._offset, self.total - self._offset * reader.lanes
        else:
            for delivery in earlier[-1]:
                delivery.rank.upstream.mark_delivered(delivery.taken)
                delivery.traced = True
            reader.history.forget_common()
            super().__init__(node, reader, _merged(node, reader, lane))

    @property
    def _key(self) -> Hashable:
        """A path has one such node. Its number would not do: `on_error` can move it, and so can a new source."""
        return "lanes", self.reader.path

    def inputs_at(self, at: Position) -> list[tuple[Operator, Position]]:
        return [(self.upstream, (at or 0) + self._offset if self.countable else at)]

    def leave(self, at: Position, left: Leftovers) -> None:
        left.records += [["same", carry_key(self.node, self.reader), True]] * self._goes_on
        super().leave(at, left)

    def _continues(self, deliveries: list[_Delivery]) -> bool:
        """Whether the same lanes can simply go on, which keeps the order."""
        now, then = self.reader, deliveries[0].rank.reader
        taken = sum(measure(delivery.taken) for delivery in deliveries)
        settings = [[stage.setting() for stage in reader.plan.stages[self.node.numbers]] for reader in (now, then)]
        return (
            self.countable
            and now.plan.data == then.plan.data
            and now.layout.lanes == then.layout.lanes
            and (now.layout == then.layout or now.layout.nodes == then.layout.nodes == 1)
            and now.rotation == then.rotation == 0
            and settings[0] == settings[1]
            and taken % now.lanes == 0
            and all(
                delivery.taken.tolist() == span(0, share(taken, delivery.rank.reader.lane, then.lanes)).tolist()
                for delivery in deliveries
            )
        )

    def chunks(self, at: Position) -> Chunks:
        return super().chunks((at or 0) + self._offset if self.countable else at)

    def mark_delivered(self, taken: Spans) -> None:
        taken = union([span(0, self._offset), taken + self._offset])
        self.reader.history.add(self._key, _Delivery(self, taken))


def _merged(node: Node, rank: Reader, lane: Input) -> Operator:
    lanes = rank.layout.lanes
    mine = [rank._replace(lane=number, lanes=lanes) for number in range(rank.lane, lanes, rank.lanes)]
    if rank.workers > 1 and len(mine) > 1 and not rank.span:
        # Each lane would deal to the workers by itself, and their sums must be the rank's deal.
        count = _merged(node, rank.alone(), lane).length
        rank = rank if count is None else rank._replace(span=rank.piece(count))
    if rank.span:
        mine.sort(key=lambda reader: reader.lane_index)
        spans = [(share(rank.span[0], at, len(mine)), share(rank.span[1], at, len(mine))) for at in range(len(mine))]
        mine = [reader._replace(span=piece) for reader, piece in zip(mine, spans)]
    inputs = list(map(lane, mine))
    if node.keeps_turns:
        return _Rounds(node, rank, inputs)
    # Another world size deals an elastic plan's lanes afresh, so it must find even a lone one in a list.
    return _RoundRobin(node, rank, inputs) if rank.plan.elastic else in_turn(node, rank, inputs)


def _in_sequence(reader: Reader, sources: Sequence[Input]) -> tuple[list[Operator], int | None, int | None]:
    """The sources, dealt to the readers as one sequence; their total; and this reader's share of it."""
    inputs, rotation = [], reader.rotation
    for source in sources:
        inputs.append(bound := source(reader._replace(rotation=rotation)))
        # Where the count is unknown, the deal moves on by one, so that small sources reach all readers.
        rotation += 1 if bound.total is None or bound.total >= ENDLESS else bound.total
    totals = [each.total for each in inputs if each.total is not None]
    if len(totals) < len(inputs) and ENDLESS not in totals:
        return inputs, None, None
    return inputs, (total := min(sum(totals), ENDLESS)), reader.share(total)


def interleave(node: Node, reader: Reader, *sources: Input) -> Operator:
    """The operator of `sl.interleave`."""
    inputs, total, count = _in_sequence(reader, sources)
    operator = in_turn(node, reader, inputs)
    operator.total, operator.count = total, count
    return operator


class Concatenated(Operator):
    """A position is [which input, its position]."""

    def __init__(self, node: Node, reader: Reader, *sources: Input) -> None:
        super().__init__(node, reader)
        self._inputs, self.total, self.count = _in_sequence(reader, sources)
        if any(each.count == ENDLESS for each in self._inputs[:-1]):
            raise UsageError("Only the last pipeline of sl.concat can be endless. Cut the others with .with_epoch(n).")
        self.countable = all(each.countable for each in self._inputs)
        self._starts = [0, *accumulate(each.count or 0 for each in self._inputs)]

    def seek(self, taken: int) -> Position:
        number = sum(start <= taken for start in self._starts[1:])
        return [number, taken - self._starts[number]]

    def mark_delivered(self, taken: Spans) -> None:
        for number, each in enumerate(self._inputs):
            each.mark_delivered(within(taken, self._starts[number], self._starts[number + 1]))

    def inputs_at(self, at: Position) -> list[tuple[Operator, Position]]:
        first, position = at or (0, None)
        return [(each, END if n < first else position if n == first else None) for n, each in enumerate(self._inputs)]

    def chunks(self, at: Position) -> Chunks:
        first, position = at or (0, None)
        for number in range(first, len(self._inputs)):
            with self._inputs[number].open(position if number == first else None) as stream:
                while chunk := stream.pull():
                    yield chunk.under(number)
