"""A lane of a source whose samples a later operator chooses."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from shardline.engine.operators.counted import CarriedPositions, Positions
from shardline.engine.operators.parts import Parts
from shardline.engine.ordering.order import Runs
from shardline.engine.ordering.spans import span
from shardline.engine.running.chunks import Chunks, Position
from shardline.sources.hashing import Numbers


class Asked(Positions):
    """The samples with the numbers that `Reader.asks` gives. It is read once, from its start."""

    def __init__(self, parts: Parts, asks: Callable[[], Iterator[Numbers]]) -> None:
        everything = Runs(span(0, int(parts.catalog.bounds[-1])))
        super().__init__(parts, everything, everything, CarriedPositions(parts.node, parts.reader), 1)
        self._asks = asks

    def chunks(self, at: Position) -> Chunks:
        return self.read(request for numbers in self._asks() for request in self.requests_for(numbers))
