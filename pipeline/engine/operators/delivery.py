"""The last operators before the training loop: the vote on an epoch's end, and the move to the device."""

from __future__ import annotations

import copy
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from shardline.engine.operators.base import Input, Operator
from shardline.engine.operators.reader import Reader
from shardline.engine.planning.plan import Node
from shardline.engine.running.chunks import Chunk, Chunks, Mark, Position
from shardline.engine.running.faults import Fault
from shardline.engine.running.movers import mover_for
from shardline.engine.voting import count_votes
from shardline.sources.errors import DataError, UsageError
from shardline.stages.base.items import Items, as_list
from shardline.stages.collate import marked_as_padding


class Together(Operator):
    """Ends when the ranks agree to. A position is [upstream's, upstream's before its latest item]."""

    def __init__(self, node: Node, reader: Reader, upstream: Input) -> None:
        super().__init__(node, reader)
        self._input, self.upstream = upstream, upstream(reader)

    def chunks(self, at: Position) -> Chunks:
        position, before = at or (None, None)
        latest: Mark = lambda: before  # noqa: E731
        until, filler = self.node.stage.until, None
        masked = any(node.kind == "batch" and node.stage.pad for node in self.node.walk())
        with self.upstream.open(position) as stream:
            while True:
                mark, chunk = stream.mark, stream.pull(1)
                if self._ranks_with_an_item(chunk is not None) < (self.reader.lanes if until == "first" else 1):
                    return
                if chunk:
                    items, latest = chunk.items, mark
                else:
                    filler = filler or self._filler(latest())
                    items = filler.holding(copy.deepcopy(filler.values))
                if until == "last":
                    items = items.holding([marked_as_padding(as_list(items.values)[0], chunk is None, masked)])
                yield Chunk(items, partial(_after, stream.mark, latest))

    def _filler(self, latest: Position) -> Items:
        """This rank's last item, read again, or another rank's first if it had none."""
        others = (self._input(self.reader._replace(lane=rank)) for rank in range(self.reader.lanes))
        with self.upstream.open(latest) as stream:
            items = stream.take(1)
        while not items and (other := next(others, None)):
            with other.open() as stream:
                items = stream.take(1)
        if not items:
            raise UsageError(
                'end_together("last") has no item to repeat on this rank. Give all ranks the same filters.'
            )
        return items

    def _ranks_with_an_item(self, mine: bool) -> int:
        ranks = self.reader.lanes
        return count_votes(mine, ranks, self.reader.runtime.group, self.node.stage.timeout) if ranks > 1 else int(mine)


def _after(now: Mark, latest: Mark, taken: int) -> Position:
    return [now(), latest()]


class OnDevice(Operator):
    """Starts each batch's move as far ahead as the device's mover asks."""

    def __init__(self, node: Node, reader: Reader, upstream: Input) -> None:
        super().__init__(node, reader, upstream(reader))

    def chunks(self, at: Position) -> Chunks:
        mover, error, ended = mover_for(self.node.stage), None, False
        coming: deque[tuple[Chunk, Callable[[], Any]]] = deque()
        with self.upstream.open(at) as stream:
            while True:
                while not ended and len(coming) <= mover.ahead:
                    chunk, error = stream.gather(1)
                    if chunk:
                        coming.append(
                            (chunk._replace(items=chunk.items.holding([None])), self._send(mover, chunk.items))
                        )
                    ended = not chunk
                    del chunk
                if not coming:
                    break
                (items, after, _), arrival = coming.popleft()
                yield Chunk(items.holding([arrival()]), after)
        if error is not None:
            raise error

    def _send(self, mover: Any, items: Items) -> Callable[[], Any]:
        began = time.perf_counter()
        try:
            arrival: Callable[[], Any] = mover.send(as_list(items.values)[0])
        except DataError as error:
            raise Fault(0, items.labels[0], error).explain(self.node.stage, skippable=False) from error
        self.reader.runtime.meters[self.node.number].add(1, time.perf_counter() - began)
        return arrival
