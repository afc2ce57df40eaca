"""Taking from several flows in turn: a lane's open shards, a rank's lanes, interleaved pipelines."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np

from shardline.stages.core.flow import Chunk, Chunks, Flow, Mark, Position
from shardline.stages.core.items import Items
from shardline.stages.planning.dealing import ENDLESS, taken_in_turn
from shardline.stages.planning.spans import Spans, union


def in_turn(flows: Sequence[Flow]) -> Flow:
    """One item from each flow in turn, passing over those that have ended."""
    return flows[0] if len(flows) == 1 else _Turns(flows)


class _Turns(Flow):
    """A position is [whose turn it is, each flow's position]."""

    def __init__(self, flows: Sequence[Flow]) -> None:
        self._flows = flows
        self._counts = [flow.count for flow in flows if flow.count is not None]
        if len(self._counts) == len(flows):
            self.count, self.total = min(sum(self._counts), ENDLESS), flows[0].total
        self.countable = all(flow.countable for flow in flows)

    def seek(self, taken: int) -> Position:
        before, now = taken_in_turn(self._counts, np.array([taken - 1, taken]))
        return [int(np.argmax(now - before)) + 1, now.tolist()]

    def retire(self, taken: Spans) -> None:
        given = taken_in_turn(self._counts, taken)
        for number, flow in enumerate(self._flows):
            flow.retire(union([given[..., number]]))

    def chunks(self, at: Position) -> Chunks:
        turn, positions = at or (0, [None] * len(self._flows))
        with ExitStack() as stack:
            streams = [stack.enter_context(flow.open(at)) for flow, at in zip(self._flows, positions)]
            live = [(turn + step) % len(streams) for step in range(len(streams))]
            while live := [number for number in live if streams[number].ready()]:
                rounds = min(streams[number].ready() for number in live)
                marks = [stream.mark for stream in streams]
                pulled = [chunk for number in live if (chunk := streams[number].pull(rounds))]
                items = Items.join([chunk.items for chunk in pulled])
                if len(live) > 1:
                    items = items.pick(np.arange(len(items)).reshape(len(live), rounds).T.ravel())
                yield Chunk(items, partial(_after, marks, live, [chunk.after for chunk in pulled]))


def _after(marks: list[Mark], live: list[int], afters: list[Callable[[int], Position]], taken: int) -> Position:
    positions = [mark() for mark in marks]
    for seat, (number, after) in enumerate(zip(live, afters)):
        positions[number] = after((taken - seat + len(live) - 1) // len(live))
    return [live[taken % len(live)], positions]
