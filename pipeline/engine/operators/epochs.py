"""Operators that set where an epoch ends: cutting and cycling."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from shardline.engine.operators.base import Input, Operator, Stream, carry_key, count_passes, history_key, whereabouts
from shardline.engine.operators.reader import Reader
from shardline.engine.ordering.carry import Leftovers
from shardline.engine.ordering.dealing import ENDLESS, share
from shardline.engine.ordering.spans import Spans, measure, span, union, within
from shardline.engine.planning.plan import Node
from shardline.engine.running.chunks import After, Chunk, Chunks, Position
from shardline.stages.inputs.indices import Mock

_FEW_BLOCKS = 20
_QUICK = ("read", "lanes", "samples", "batch", "shuffle", "device")


class Cut(Operator):
    """Items `start` up to `stop` of `upstream`, in steps. A position is [upstream's, items seen]."""

    def __init__(self, node: Node, reader: Reader, upstream: Operator, start: int, stop: int, step: int = 1) -> None:
        super().__init__(node, reader, upstream)
        self._start, self._stop, self._step = start, stop, step
        if upstream.count is not None and upstream.total is not None:
            self.count = self._kept(upstream.count)
            least, longer = (ENDLESS, 0) if upstream.total >= ENDLESS else divmod(upstream.total, reader.lanes)
            self.total = min(longer * self._kept(least + 1) + (reader.lanes - longer) * self._kept(least), ENDLESS)

    def _kept(self, count: int) -> int:
        stop = min(count, self._stop)
        return ENDLESS if stop >= ENDLESS else len(range(self._start, stop, self._step))

    def seek(self, taken: int) -> Position:
        seen = min(self._start + taken * self._step, self.upstream.count or 0)
        return [seen, seen]

    def mark_delivered(self, taken: Spans) -> None:
        seen = union([span(0, self._start if len(taken) else 0), self._start + taken * self._step])
        seen = union([seen.clip(0, min(self.upstream.count or 0, self._stop))])
        self.reader.history.add(history_key(self.node, self.reader, "cut"), measure(seen))
        self.upstream.mark_delivered(seen)

    def _position(self, at: Position) -> Position:
        return at or (self.seek(0) if self.countable else (None, 0))

    def inputs_at(self, at: Position) -> list[tuple[Operator, Position]]:
        return [(self.upstream, self._position(at)[0])]

    def leave(self, at: Position, left: Leftovers) -> None:
        key, carry = carry_key(self.node, self.reader, "cut"), self.reader.carry
        left.records.append(["most", key, (carry.facts.get(key, 0) if carry else 0) + self._position(at)[1]])
        super().leave(at, left)

    def chunks(self, at: Position) -> Chunks:
        position, seen = self._position(at)
        with self.upstream.open(position) as stream:
            while seen < self._stop and (chunk := stream.pull(self._stop - seen)):
                if seen + len(chunk.items) == self._stop and not at:
                    self._before_last_chunk(stream)
                first = self._start - seen if seen < self._start else (self._start - seen) % self._step
                yield Chunk(chunk.items[first :: self._step], partial(_after, chunk.after, seen, first, self._step))
                seen += len(chunk.items)

    def _before_last_chunk(self, stream: Stream) -> None:
        """Hear that an unbroken pass has taken all that it will from `stream`."""


def _after(after: After, seen: int, first: int, step: int, taken: int) -> Position:
    passed = first + (taken - 1) * step + 1
    return [after(passed), seen + passed]


def _passed_before(node: Node, reader: Reader) -> int:
    """How many items a rank had taken from the node's input under the epoch's earlier layouts."""
    carried: int = reader.carry.facts.get(carry_key(node, reader, "cut"), 0) if reader.carry else 0
    return carried + sum(map(max, reader.history.before(history_key(node, reader, "cut"))))


def sliced(node: Node, reader: Reader, upstream: Input) -> Operator:
    """The operator of `Slice`."""
    stage, passed = node.stage, _passed_before(node, reader)
    start, stop = max(stage.start - passed, 0), ENDLESS if stage.stop is None else max(stage.stop - passed, 0)
    if reader.carry and passed > stage.start:  # The next item to keep may be less than a step away.
        start = (stage.start - passed) % stage.step
    whole = Cut(node, reader, upstream(reader.alone()), start, stop, stage.step)
    if reader.workers == 1:
        return whole
    if whole.length is not None:
        return Cut(node, reader, whole, *reader.piece(whole.length))
    start, stop = (share(edge, reader.worker_index, reader.workers) for edge in (start, stop))
    return Cut(node, reader, upstream(reader), start, stop, stage.step)


class FixedEpoch(Cut):
    """The operator of `WithEpoch`."""

    def __init__(self, node: Node, reader: Reader, upstream: Input) -> None:
        length = max(node.stage.length - _passed_before(node, reader), 0)
        (start, stop), self._cycles = reader.piece(length), Cycles(node, reader._replace(span=None), upstream)
        super().__init__(node, reader, self._cycles, 0, stop - start)
        if self._cycles.total != 0:
            self.count, self.total = stop - start, length * reader.lanes

    def _before_last_chunk(self, stream: Stream) -> None:
        """Warn if the epoch ends within its first cycle, before samples that no other epoch will reach either."""
        node, runtime = self.node, self.reader.runtime
        if (
            self.reader.history.earlier
            or self.reader.carry
            or node.promises.live_source
            or not (sources := self._unreached())
        ):
            return
        if (first := self._cycles.cycle(0).count) is None:
            first = ENDLESS * any(source.number not in runtime.reached for source in sources)
            # A look at the next item settles it, unless a filter or a window could make that a long wait.
            if stream.buffered or all(inner.keeps_count and inner.kind in _QUICK for inner in node.inputs[0].walk()):
                with suppress(Exception):  # That item is beyond the epoch, and so are its errors.
                    first = ENDLESS if (chunk := stream.pull(1)) and chunk.after(1)[0] == 0 else 0
        if (first or 0) > self._stop:
            runtime.warn_once(
                f"{node.stage!r} ends every epoch within the same first samples of {sources[0].stage!r}, or of its "
                "files, so the others are never seen. Make one endless pass with .repeat(), and count the steps in "
                "the loop. Or shuffle: tar shards then need an index (shardline index URLS), and no resampling."
            )

    def _unreached(self) -> Sequence[Node]:
        """The sources that are read from the same start in every epoch, and were never seen to reach an end."""
        nodes, reached = list(self.node.walk()), self.reader.runtime.reached
        sources = [node for node in nodes if node.kind == "read" and not isinstance(node.stage, Mock)]
        sources += [node for node in nodes if node.kind == "iterate" and isinstance(node.stage.items, Sequence)]
        # A pool may have read to the end. That brings no other samples into the epoch, as a window or a cycle can.
        others = any(node.kind in ("shuffle", "window", "mix", "cycles", "epoch", "generator") for node in nodes[:-1])
        alone = len(sources) == 1 and not others
        return [node for node in sources if reached.get(node.number, "") in ("", "end" if alone else "")]


def warn_of_padded_cycles(node: Node, reader: Reader, blocks: int) -> None:
    """Hear that a packing stage has made so many blocks of all its input."""
    if node.placement.cycled and blocks < _FEW_BLOCKS and not reader.plan.elastic:
        reader.runtime.warn_once(
            f"{node.stage!r} makes fewer than {_FEW_BLOCKS} blocks of {next(node.walk()).stage!r} on each reader, and "
            "pads the last in every cycle, so its share of the tokens is below its weight. Pack after the mixture, "
            'with by="input_ids", or pass lanes= and elastic=True, which packs across the cycles.'
        )


@dataclass
class _Delivery:
    """What one reader of an earlier layout took from its cycles, until it is traced to the sources."""

    cycles: Cycles
    taken: Spans
    finished: int
    begun: int
    traced: bool = False


def _leaves_nothing(node: Node) -> bool:
    """Whether a cycle that every reader has finished is empty on any other layout."""
    return all(
        (inner.kind != "batch" or not inner.stage.drop_last)
        and (inner.kind != "mix" or (inner.stage.until == "last" and not inner.stage.repeats))
        and inner.kind not in ("slice", "epoch")
        for inner in node.inputs[0].walk()
    )


class Cycles(Operator):
    """The input, bound afresh for each cycle. A position is [the cycle, the input's].

    The cycles' items are dealt to the readers as one sequence, so readers never differ by more than one.
    """

    unit = "cycles"

    def __init__(self, node: Node, reader: Reader, upstream: Input) -> None:
        super().__init__(node, reader)
        cycles = getattr(node.stage, "epochs", None)
        self._input, self._cycles = upstream, ENDLESS if cycles is None else cycles
        # A reader can be dealt nothing of a tiny source many times over.
        self.patience = 1000 + 32 * (reader.readers - 1)
        # Earlier layouts have finished the cycles before the first. Those that they began have less left, and all
        # later ones are as long as each other.
        self._first, self._begun = reader.history.common(history_key(node, reader, "begun"), self._traced)
        self._carried, self._latest = 0, dict[int, Operator]()
        if reader.carry:  # Without a fact, every lane had finished.
            self._first, self._carried = fact = reader.carry.facts.get(carry_key(node, reader, "cycles"), (0, 0))
            self._begun, self._cycles = self._carried, self._cycles if isinstance(fact, list) else 0
        key = history_key(node, reader, "sizes")
        self._counted = False
        if (measured := reader.history.common(key, self._measure)) is None:
            self._dealt, self._steady = [0], 1
            self.count = self.total = ENDLESS if self._cycles >= ENDLESS else None
            return
        (self._dealt, self._steady, self.countable), self._counted = measured, True
        if not self._steady:
            self._cycles = min(self._cycles, self._begun)
        self.total = self._before(self._cycles)
        self.count = reader.share(self.total)

    def _measure(self) -> tuple[list[int], int, bool] | None:
        """The items before each cycle that was begun, those in each later one, and whether all are countable."""
        dealt, countable = [0], True
        for cycle in range(self._first, self._begun + 1):
            bound = self._input(self._enter(cycle, self.reader, dealt[-1]))
            if bound.total is None:
                return None
            countable, self._latest = countable and bound.countable, self._latest or {cycle: bound}
            dealt.append(min(dealt[-1] + bound.total, ENDLESS))
        return dealt[:-1], bound.total or 0, countable

    def _traced(self) -> tuple[int, int]:
        """The first cycle with anything left, and the first untouched one. Those between are put in the history."""
        earlier = self.reader.history.before(history_key(self.node, self.reader, "cycles"))
        deliveries: list[_Delivery] = earlier[-1] if earlier else []
        begun = max((delivery.begun for delivery in deliveries), default=0)
        first = min((each.finished for each in deliveries), default=0) if begun and _leaves_nothing(self.node) else 0
        for delivery in (delivery for delivery in deliveries if not delivery.traced):
            old, taken, delivery.traced = delivery.cycles, delivery.taken, True
            for cycle in range(first, delivery.begun):
                old.cycle(cycle).mark_delivered(within(taken, old._mine_before(cycle), old._mine_before(cycle + 1)))
        return first, begun

    def cycle(self, number: int) -> Operator:
        """The operator of one cycle."""
        if number not in self._latest:
            self._latest = {number: self._input(self._enter(number, self.reader, self._before(number)))}
        return self._latest[number]

    def cycle_of_lane(self, number: int, lane: int) -> Operator:
        """That of another lane, for a cycle in which no earlier layout had a part."""
        return self._input(self._enter(number, self.reader._replace(lane=lane), self._before(number)))

    def _before(self, cycle: int) -> int:
        """The items of all readers before a cycle. Where those are unknown, one for each cycle."""
        later = max(cycle - self._first * self._counted, 0)
        listed = min(later, len(self._dealt) - 1)
        steady = ENDLESS if cycle >= ENDLESS and self._steady else (later - listed) * self._steady
        return min(self._dealt[listed] + steady, ENDLESS)

    def _enter(self, cycle: int, reader: Reader, dealt: int) -> Reader:
        """`reader`, which is this operator's or that of a source within it, in a cycle `dealt` items further on."""
        path, is_carried = self.reader.path, cycle < self._carried
        return reader._replace(
            path=(*path, self.node.placement.order_index, cycle, *reader.path[len(path) + 2 :]),
            rotation=reader.rotation + dealt,
            following=partial(self._enter_next, cycle) if cycle + 1 < self._cycles and not is_carried else None,
            carry=reader.carry if is_carried else None,
        )

    def _enter_next(self, cycle: int, reader: Reader) -> Reader:
        return self._enter(cycle + 1, reader, self._before(cycle + 1) - self._before(cycle))

    def inputs_at(self, at: Position) -> list[tuple[Operator, Position]]:
        first, position = at or (self._first, None)
        cycles = range(first, min(max(first + bool(at), self._begun), self._cycles))
        return [(self.cycle(cycle), position if cycle == first else None) for cycle in cycles]

    def leave(self, at: Position, left: Leftovers) -> None:
        first = min(at[0] if at else self._first, self._cycles)
        untouched = min(max(first + bool(at), self._begun), self._cycles)
        if self._cycles:
            record = [whereabouts(self), first, untouched, self._cycles]
            left.records.append(["cycles", carry_key(self.node, self.reader, "cycles"), record])
        count_passes(self.node.inputs[0], first / self.reader.lanes, left)
        super().leave(at, left)

    def _mine_before(self, cycle: int) -> int:
        return self.reader.share(self._before(cycle))

    def _cycle_of(self, number: int) -> int:
        # The guess spares most of a search among endless cycles.
        near = max(self._begun + (number * self.reader.readers - self._dealt[-1]) // max(self._steady, 1), 0)
        if near < self._cycles and self._mine_before(near) <= number < self._mine_before(near + 1):
            return near
        low, high = max(near - self.reader.readers - 1, 0), min(near + self.reader.readers + 1, self._cycles)
        if low > high or not self._mine_before(low) <= number < self._mine_before(high):
            low, high = 0, self._cycles + 1
        return low + bisect_right(range(low, high), number, key=self._mine_before) - 1

    def seek(self, taken: int) -> Position:
        cycle = self._cycle_of(taken)
        return [cycle, taken - self._mine_before(cycle)]

    def mark_delivered(self, taken: Spans) -> None:
        # Cycles that were begun earlier are recorded by every reader, since this record replaces those.
        begun = max(self._cycle_of(int(taken[-1, 1]) - 1) + 1 if len(taken) else 0, self._begun)
        unbroken = int(taken[0, 1]) if len(taken) and not taken[0, 0] else 0
        delivery = _Delivery(self, taken, min(self._cycle_of(unbroken), begun), begun)
        self.reader.history.add(history_key(self.node, self.reader, "cycles"), delivery)

    def chunks(self, at: Position) -> Chunks:
        first, position = at or (self._first, None)
        meters = self.reader.runtime.meters[self.node.numbers]
        for cycle in range(first, self._cycles):
            read, skips = sum(meter.items for meter in meters), sum(meter.skips for meter in meters)
            with self.cycle(cycle).open(position) as stream:
                if not stream.ready() and position is None and not self._counted:
                    # An empty cycle weighs more if it read much, or if it skipped, which may have meant retries.
                    weight = (sum(meter.items for meter in meters) - read) // 1000
                    weight += 30 * (sum(meter.skips for meter in meters) > skips)
                    yield Chunk.empty(1 + min(weight, self.patience // (4 * self.reader.readers)))
                while chunk := stream.pull():
                    yield chunk.under(cycle)
            position = None
