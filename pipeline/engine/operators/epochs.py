"""Operators that set where an epoch ends: cutting and cycling."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from shardline.engine.operators.base import Input, Operator, Stream, history_key
from shardline.engine.operators.reader import Reader
from shardline.engine.ordering.dealing import ENDLESS, share
from shardline.engine.ordering.spans import Spans, measure, span, union, within
from shardline.engine.planning.plan import Node
from shardline.engine.running.chunks import After, Chunk, Chunks, Position
from shardline.stages.inputs.indices import Mock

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

    def chunks(self, at: Position) -> Chunks:
        position, seen = at or (self.seek(0) if self.countable else (None, 0))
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
    return sum(map(max, reader.history.before(history_key(node, reader, "cut"))))


def sliced(node: Node, reader: Reader, upstream: Input) -> Operator:
    """The operator of `Slice`."""
    stage, passed = node.stage, _passed_before(node, reader)
    start, stop = max(stage.start - passed, 0), ENDLESS if stage.stop is None else max(stage.stop - passed, 0)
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
        if self.reader.history.earlier or node.promises.live_source or not (sources := self._unreached()):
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
        # Cycles that an earlier layout began have less left. All later ones are as long as each other.
        begun = max(map(max, reader.history.before(history_key(node, reader, "cycles"))), default=0)
        self._dealt, self._steady, self._counted = [0], 1, False
        for cycle in range(begun + 1):
            bound = self.cycle(cycle)
            if bound.total is None:
                self._dealt, self._steady = [0], 1
                self.count = self.total = ENDLESS if self._cycles >= ENDLESS else None
                return
            if cycle < begun:
                self._dealt.append(min(self._dealt[-1] + bound.total, ENDLESS))
            else:
                self._steady = bound.total
        if not self._steady:
            self._cycles = min(self._cycles, begun)
        self.total, self.countable, self._counted = self._before(self._cycles), bound.countable, True
        self.count = reader.share(self.total)

    def cycle(self, number: int) -> Operator:
        """The operator of one cycle."""
        return self._input(self._enter(number, self.reader, self._before(number)))

    def _before(self, cycle: int) -> int:
        """The items of all readers before a cycle. Where those are unknown, one for each cycle."""
        listed = min(cycle, len(self._dealt) - 1)
        steady = ENDLESS if cycle >= ENDLESS and self._steady else (cycle - listed) * self._steady
        return min(self._dealt[listed] + steady, ENDLESS)

    def _enter(self, cycle: int, reader: Reader, dealt: int) -> Reader:
        """`reader`, which is this operator's or that of a source within it, in a cycle `dealt` items further on."""
        path = self.reader.path
        following = partial(self._enter, cycle + 1, dealt=self._before(cycle + 1) - self._before(cycle))
        return reader._replace(
            path=(*path, self.node.placement.order_index, cycle, *reader.path[len(path) + 2 :]),
            rotation=reader.rotation + dealt,
            following=following if cycle + 1 < self._cycles else None,
        )

    def _mine_before(self, cycle: int) -> int:
        return self.reader.share(self._before(cycle))

    def _cycle_of(self, number: int) -> int:
        return bisect_right(range(self._cycles + 1), number, key=self._mine_before) - 1

    def seek(self, taken: int) -> Position:
        cycle = self._cycle_of(taken)
        return [cycle, taken - self._mine_before(cycle)]

    def mark_delivered(self, taken: Spans) -> None:
        # Cycles that were begun earlier are recorded by every reader, since this record replaces those.
        begun = max(self._cycle_of(int(taken[-1, 1]) - 1) + 1 if len(taken) else 0, len(self._dealt) - 1)
        self.reader.history.add(history_key(self.node, self.reader, "cycles"), begun)
        for cycle in range(begun):
            self.cycle(cycle).mark_delivered(within(taken, self._mine_before(cycle), self._mine_before(cycle + 1)))

    def chunks(self, at: Position) -> Chunks:
        first, position = at or (0, None)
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
