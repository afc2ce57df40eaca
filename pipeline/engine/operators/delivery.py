"""The last operators before the training loop: the vote on an epoch's end, and the move to the device."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from typing import Any

from shardline.engine.operators.base import Input, Operator, Stream
from shardline.engine.operators.reader import Reader
from shardline.engine.planning.plan import Node
from shardline.engine.running.chunks import Chunk, Chunks, Mark, Position
from shardline.engine.running.faults import Fault
from shardline.engine.running.movers import FloatImages, mover_for
from shardline.engine.voting import cast_vote
from shardline.sources.codecs.decoder import Decoder
from shardline.sources.errors import DataError, UsageError
from shardline.stages.base.items import Items, as_list, duplicate
from shardline.stages.collate import marked_as_padding


class Together(Operator):
    """Ends when the ranks agree to. A position is [upstream's, upstream's before its latest item]."""

    def __init__(self, node: Node, reader: Reader, upstream: Input) -> None:
        super().__init__(node, reader)
        self._input, self.upstream = upstream, upstream(reader)

    def inputs_at(self, at: Position) -> list[tuple[Operator, Position]]:
        return [(self.upstream, at and at[0])]

    def chunks(self, at: Position) -> Chunks:
        position, before = at or (None, None)
        latest: Mark = lambda: before  # noqa: E731
        until, filler, alone = self.node.stage.until, None, self.reader.lanes == 1
        masked = any(node.kind == "batch" and node.stage.pad for node in self.node.walk())
        with self.upstream.open(position) as stream:
            coming: _Step | None = None
            while True:
                start, chunk, end, count_votes = coming or self._ask(stream)
                if count_votes() < (self.reader.lanes if until == "first" else 1):
                    return
                # The next vote is cast before this step begins, and is counted while it runs.
                coming = None if alone else self._ask(stream)
                is_own = chunk is not None and not self._is_hole(chunk)
                if chunk and is_own:
                    items, latest = chunk.items, start
                else:
                    filler = filler or self._filler(latest())
                    items = filler.holding(duplicate(as_list(filler.values))).crediting([[]])
                if until == "last":
                    items = items.holding([marked_as_padding(as_list(items.values)[0], not is_own, masked)])
                yield Chunk(items, partial(_after, end, latest))
                del chunk, items

    def _ask(self, stream: Stream) -> _Step:
        """Take the next item, and vote on it. An error is raised when that item is due."""
        start, (chunk, error) = stream.mark, stream.gather(1)
        if error is not None:
            return start, None, start, partial(_raise, error)
        return start, chunk, stream.mark, self._vote(chunk is not None)

    def _is_hole(self, chunk: Chunk) -> bool:
        """Whether it is the turn of a lane that has ended."""
        return self.node.inputs[0].keeps_turns and bool(chunk.items.holes())

    def _filler(self, latest: Position) -> Items:
        """This rank's last item, read again, or another rank's first if it had none."""
        # After a change of layout, this rank may not have what it takes to read its own again.
        reader = self.reader.afresh() if self.reader.carry or self.reader.plan.elastic else self.reader
        others = (self._input(reader._replace(lane=rank)).open() for rank in range(reader.lanes))
        for stream in chain([self.upstream.open(latest)] if reader is self.reader else [], others):
            with stream:
                while chunk := stream.pull(1):
                    if not self._is_hole(chunk):
                        return chunk.items
        raise UsageError('end_together("last") has no item to repeat on this rank. Give all ranks the same filters.')

    def _vote(self, mine: bool) -> Callable[[], int]:
        ranks = self.reader.lanes
        return cast_vote(mine, ranks, self.reader.runtime.group, self.node.stage.timeout) if ranks > 1 else lambda: mine


_Step = tuple[Mark, Chunk | None, Mark, Callable[[], int]]
"""The position before an item, the item if there is one, the position after it, and how many ranks have one."""


def _raise(error: Exception) -> int:
    raise error


def _after(now: Mark, latest: Mark, taken: int) -> Position:
    return [now(), latest()]


class OnDevice(Operator):
    """Starts each batch's move as far ahead as the device's mover asks.

    Under `parallel`, images that stay on the CPU are finished on a thread, one batch ahead.
    """

    def __init__(self, node: Node, reader: Reader, upstream: Input) -> None:
        super().__init__(node, reader, upstream(reader))

    def chunks(self, at: Position) -> Chunks:
        stage, before = self.node.stage, list(self.node.walk())
        if stage.mix and (moved := [name for node in before for own in _decoders(node) for name in own.companions]):
            raise UsageError(f"mix would leave {moved} as they are, so that they no longer fit their image.")
        has_work = stage.normalize or stage.dtype or stage.mix or any(node.leaves_unfinished for node in before)
        aside = bool(stage.is_cpu and has_work and self.reader.plan.workers and not self.node.promises.live_source)
        mover, error, ended = mover_for(stage, _float_images(self.node)), None, False
        coming: deque[tuple[Chunk, Callable[[], Any]]] = deque()
        with self.upstream.open(at) as stream, ThreadPoolExecutor(1, "shardline-finish") as thread:
            while True:
                while not ended and len(coming) <= max(mover.ahead, aside):
                    chunk, error = stream.gather(1)
                    if chunk:
                        send = partial(self._send, mover, chunk.items)
                        arrival = _aside(thread, send) if aside else send()
                        coming.append((chunk._replace(items=chunk.items.holding([None])), arrival))
                        del send, arrival
                    ended = not chunk
                    del chunk
                if not coming:
                    break
                items, after, _ = coming[0][0]
                yield Chunk(items.holding([coming.popleft()[1]()]), after)
        if error is not None:
            raise error

    def _send(self, mover: Any, items: Items) -> Callable[[], Any]:
        began = time.perf_counter()
        try:
            arrival: Callable[[], Any] = mover.send(as_list(items.values)[0], int(items.seeds[0]))
        except DataError as error:
            raise Fault(0, items.labels[0], error).explain(self.node.stage, skippable=False) from error
        self.reader.runtime.meters[self.node.number].add(1, time.perf_counter() - began)
        return arrival


def _decoders(node: Node) -> list[Decoder]:
    return [own for step in (*node.member_steps, *node.steps) for own in step.work.chosen_decoders().values()]


def _float_images(node: Node) -> FloatImages:
    """A sample comes from one of a mixture's inputs, so their counts do not add up."""
    own, inputs = [each for one in _decoders(node) for each in one.float_images], list(map(_float_images, node.inputs))
    most = max((each.most for each in inputs), default=0)
    return FloatImages(len(own) + most, frozenset(own).union(*(each.channels for each in inputs)))


def _aside(thread: ThreadPoolExecutor, send: Callable[[], Callable[[], Any]]) -> Callable[[], Any]:
    try:
        sent = thread.submit(send)
    except RuntimeError:  # The main thread has ended, and with it all such pools.
        thread.shutdown()
        return send()
    return lambda: sent.result()()
