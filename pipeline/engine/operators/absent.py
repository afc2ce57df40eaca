"""Stands for a source that was taken out of a mixture, so that what the others gave beside it can be worked out."""

from __future__ import annotations

import numpy as np

from shardline.engine.operators.base import Operator, history_key
from shardline.engine.operators.reader import Reader
from shardline.engine.ordering.dealing import ENDLESS
from shardline.engine.ordering.spans import Spans, measure
from shardline.engine.planning.plan import Node
from shardline.engine.running.chunks import Chunk, Chunks, Position
from shardline.stages.base.items import HOLE, Items

_AT_ONCE = 64


class Absent(Operator):
    """Gives as many holes as the source had items. The node's stage is (that number, whether it was countable)."""

    def __init__(self, node: Node, reader: Reader) -> None:
        super().__init__(node, reader)
        total, self.countable = node.stage
        if total is not None:
            given = sum(map(sum, reader.history.before(history_key(node, reader))))
            self.total = total if total >= ENDLESS else total - given
            self.count = reader.share(self.total)

    def mark_delivered(self, taken: Spans) -> None:
        self.reader.history.add(history_key(self.node, self.reader), measure(taken))

    def inputs_at(self, at: Position) -> list[tuple[Operator, Position]]:
        return []

    def chunks(self, at: Position) -> Chunks:
        while True:
            yield Chunk(Items([HOLE] * _AT_ONCE, np.zeros(_AT_ONCE, np.uint64), [None] * _AT_ONCE), lambda _: None)
