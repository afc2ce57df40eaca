"""Runs a user's generator, as a source or as a stage. Its state cannot be saved, so a resume replays the epoch."""

from __future__ import annotations

import time
from collections.abc import Generator, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from shardline.engine.operators.base import Input, Operator, as_check, common_seed, own_seed
from shardline.engine.operators.reader import Reader
from shardline.engine.ordering.carry import Leftovers
from shardline.engine.planning.plan import Node
from shardline.engine.planning.promises import RESHARD
from shardline.engine.running.chunks import Chunk, Chunks, Position
from shardline.engine.running.faults import raising_for
from shardline.engine.running.program import TASK_BYTES
from shardline.engine.running.watchdog import Busy
from shardline.sources.hashing import Numbers, Seeds, spread
from shardline.stages.base.credits import source_of
from shardline.stages.base.items import Items, as_list
from shardline.stages.base.randomness import Scope
from shardline.stages.base.values import fingerprint, key_in, size_of
from shardline.stages.batch import gives_batches
from shardline.stages.inputs.generated import Share

# A chunk ends at whichever comes first. The generator's own random state is kept between chunks, so
# where they end changes nothing.
_MOST_ITEMS, _MOST_SECONDS = 64, 0.002
_NO_INPUT = object()


class Generated(Operator):
    """A position is [items given, a check of them all]."""

    def __init__(self, node: Node, reader: Reader, upstream: Input | None = None) -> None:
        super().__init__(node, reader)
        self._input = upstream and upstream(reader)
        self._live = not upstream and node.stage.live
        self._quota = None
        if not upstream and node.stage.count is not None:
            self._quota = reader.span[1] - reader.span[0] if reader.span else reader.share(int(node.stage.count))
            # With a count, DataLoader workers could reach their share of a live source by discarding items.
            self.count, self.total = (None, None) if self._live else (self._quota, int(node.stage.count))

    def inputs_at(self, at: Position) -> list[tuple[Operator, Position]]:
        return [(self._input, None)] if self._input else []

    def leave(self, at: Position, left: Leftovers) -> None:
        left.obstacle = self.node.promises.why_not(RESHARD)

    def chunks(self, at: Position) -> Chunks:
        node, reader, (delivered, *saved) = self.node, self.reader, at or [0]
        scope = Scope(not self._live, node.placement.limits, (reader.number, reader.readers))
        scope.grouped = gives_batches(reader.runtime.stages[: node.number + 1])
        with scope.entered(again=True):
            scope.reseed(own_seed(node, reader, "globals"))
        given, running, error = 0, np.zeros(1, np.uint64), None
        with closing(call := _Call(node, self._input, self._share(), scope)):
            while not error and not call.ended:
                values, labels, marks, credits, error = call.gather(1 if self._live else _MOST_ITEMS, reader)
                numbers = np.arange(given, given + len(values))
                ids = spread(np.array(marks, np.uint64), numbers)
                running = running[-1:] + np.concatenate([np.zeros(1, np.uint64), np.cumsum(ids)])
                if given < delivered <= given + len(values) and saved not in (
                    [],
                    [as_check(running[delivered - given])],
                ):
                    raise self.changed(f"what {node.stage!r} gives in its first {delivered} items")
                skipped = min(max(delivered - given, 0), len(values))
                items = Items(values, *self._identify(numbers, labels), ids, credits)[skipped:]
                yield Chunk(items, partial(_after, given + skipped, running[skipped:]))
                given += len(values)
        if error:
            raise error
        reader.runtime.reached[node.number] = "end"
        if given < delivered:
            raise self.changed(
                f"the output of {node.stage!r}, which gave {given} items when replayed, not {delivered},"
            )

    def _share(self) -> Share:
        reader, seed = self.reader, common_seed(self.node, self.reader, "iterable")
        return Share(reader.first_item, reader.readers, self._quota, seed, reader.workers > 1)

    def _identify(self, numbers: Numbers, labels: list[Any]) -> tuple[Seeds, Any]:
        """The seeds and labels of the items with these numbers."""
        node, reader = self.node, self.reader
        if node.kind == "iterate":  # An item is the same whichever reader has it.
            indices = numbers * reader.readers + reader.first_item
            return spread(common_seed(node, reader, "samples", reader.loader_seed), indices), indices
        if node.kind == "generate":
            labels = [(f"reader {reader.number}", number) for number in numbers.tolist()]
        return spread(own_seed(node, reader, "items"), numbers), labels


def _after(given: int, running: Seeds, taken: int) -> Position:
    return [given + taken, as_check(running[taken])]


class _Call:
    """One call of a generator. `_input` is the last item that it took, and the scope has that item's label."""

    def __init__(self, node: Node, upstream: Operator | None, share: Share, scope: Scope) -> None:
        self._node, self._scope, self.ended = node, scope, False
        self._input_id, self._waited, self._input = 0, 0.0, _NO_INPUT
        self._output, self._output_mark, self._unspent, self._source = _NO_INPUT, 0, list[Any](), 0
        # A sequence is data, and no code. Later stages may have changed its elements in place.
        self._is_data = node.kind == "iterate" and isinstance(node.stage.items, Sequence)
        self._outputs: Generator[Any, None, None] = self._run(upstream) if upstream else node.stage.produce(share)

    def _run(self, upstream: Operator) -> Generator[Any, None, None]:
        with closing(self._inputs(upstream)) as inputs:
            yield from self._node.stage.run(inputs)

    def _inputs(self, upstream: Operator) -> Generator[Any, None, None]:
        with upstream.open() as stream:
            while True:
                start = time.perf_counter()
                with Busy(self._node.stage):
                    chunk = stream.pull()
                self._waited += time.perf_counter() - start
                if chunk is None:
                    return
                items = chunk.items
                for self._scope.label, self._input_id, self._input, credit in zip(
                    items.labels, items.ids.tolist(), as_list(items.values), as_list(items.credits)
                ):
                    self._unspent.append(credit)
                    self._source = source_of(credit)
                    self._scope.item = self._input
                    self._scope.next_turn()
                    yield self._input

    def _mark(self, value: Any) -> int:
        """Tells an output from what another generator would give. It is taken before later stages change it."""
        if value is self._input or self._is_data:
            return self._input_id
        if value is not self._output:  # One that is given again may have been changed by now.
            key, known = key_in(value), (None, key_in(self._output), key_in(self._input))
            self._output, self._output_mark = value, fingerprint(value if key in known else key)
        return self._input_id ^ self._output_mark

    def gather(self, most: int, reader: Reader) -> tuple[list[Any], list[Any], list[int], Any, Exception | None]:
        """Some outputs, the label of the last input before each, their marks and credits, and the error after them."""
        node, scope, error = self._node, self._scope, None
        values, labels, marks, credits = list[Any](), list[Any](), list[int](), list[Any]()
        start, self._waited, room = time.perf_counter(), 0.0, TASK_BYTES * node.placement.share
        # A live source may wait for its next item as long as it likes.
        busy = Busy(node.stage, (lambda: [scope.label]) if most > 1 else None)
        try:
            with scope.entered(again=True), busy, raising_for(node.stage):
                for value in self._outputs:
                    scope.next_turn()
                    values.append(value)
                    labels.append(scope.label)
                    marks.append(self._mark(value))
                    if node.inputs:  # An output counts for the inputs that were taken since the last.
                        credits.append(self._unspent[0] if len(self._unspent) == 1 else self._unspent or ~self._source)
                        self._unspent = []
                    room -= size_of(value)
                    if len(values) == most or room < 0 or time.perf_counter() - start > _MOST_SECONDS:
                        break
                else:
                    self.ended = True
        except Exception as raised:
            error = raised
        reader.runtime.meters[node.number].add(len(values), time.perf_counter() - start - self._waited)
        return values, labels, marks, credits if node.inputs else np.full(len(values), node.number, np.int32), error

    def close(self) -> None:
        """Run the generator's `finally` blocks."""
        self._outputs.close()
