"""What all of one lane's readings of a catalog's parts have in common."""

from __future__ import annotations

import copy
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from itertools import repeat
from typing import Any, TypeVar

import numpy as np

from shardline.engine.operators.base import carry_key, common_seed, history_key
from shardline.engine.operators.reader import Reader
from shardline.engine.ordering.carry import Leftovers
from shardline.engine.ordering.editions import Edition
from shardline.engine.planning.plan import Node
from shardline.engine.running.faults import settle
from shardline.engine.running.watchdog import Busy
from shardline.sources.catalog import Reading, Run
from shardline.sources.errors import DataError
from shardline.sources.hashing import Seeds, derive
from shardline.stages.base.items import Items
from shardline.stages.ranks import Layout

Request = TypeVar("Request")

INTERLEAVED = 4
"""How many parts a shuffled lane reads at once, where it must read each from end to end."""

_MOST_OPEN = 64
_ITEM_OVERHEAD = 200


class Parts:
    """Opens readings ahead, counts what they give, and applies `on_error` to what they lose.

    Attributes:
        seeds: That of the epoch's order, or None if it is not shuffled, and that of the parts' nodes.
        editions: Those of the data since this cycle was begun, with the reader's own as the last.
        edges: The part at which each edition's begin, and the number of all.
        is_revised: Whether the latest edition is new to this cycle.
    """

    def __init__(self, node: Node, reader: Reader) -> None:
        self.node, self.reader, runtime = node, reader, reader.runtime
        own, before = node.edition or runtime.edition(node.number), _editions_before(node, reader)
        self.is_revised = bool(before) and before[-1] != own
        self.editions = [*before, own] if self.is_revised or not before else before
        self.catalog, self.storage = runtime.catalog(node.number, self.editions), runtime.storage(node.number)
        self.edges = getattr(self.catalog, "edges", [0, len(self.catalog.names)])
        if reader.carry and self.is_revised:
            reader.carry.revised[carry_key(node, reader, "order")] = [list(self.layout), self.editions[:-1]]
        self.meter, self._item_bytes = runtime.meters[node.number], 0.0
        self.shuffled: bool = node.stage.shuffles(node.placement.shuffled)
        self._seed(reader)

    def _seed(self, reader: Reader) -> None:
        node = self.node
        self.seeds = common_seed(node, reader, "order") if self.shuffled else None, derive(node.placement.seed, "nodes")
        self.draws_seed = common_seed(node, reader, "draws", reader.loader_seed)

    def reseeded(self, reader: Reader) -> Parts:
        """The same parts with the seeds of a reader in another epoch or cycle."""
        other = copy.copy(self)
        other._seed(reader)
        return other

    def item_bytes(self) -> float:
        """The memory that a recent sample took."""
        return self._item_bytes

    def ahead(
        self,
        requests: Iterator[Request],
        start: Callable[[Request], Reading],
        part: Callable[[Request], int],
        is_sliver: Callable[[Request], bool] = lambda _: False,
    ) -> Generator[tuple[Request, Iterator[Run]], None, None]:
        """Each request with its runs. Later requests are started while the storage has room for them."""
        started: deque[tuple[Request, Reading]] = deque()
        storage, coming = self.storage, True

        def may_start() -> bool:
            if not storage or len(started) >= _MOST_OPEN or storage.is_direct(self.catalog.names[part(started[-1][0])]):
                return False
            return storage.has_room()

        def start_more() -> None:
            nonlocal coming
            while coming and (not started or may_start()):
                if (request := next(requests, None)) is None:
                    coming = False
                else:
                    started.append((request, _attempt(start, request)))

        def runs(request: Request, reading: Reading) -> Iterator[Run]:
            for run in _split_at_damage(self._counted(reading, part(request))):
                yield run
                start_more()  # Room comes as a long part nears its end.
            # A sliver of a part, which even dealing leaves at a lane's edge, is soon read and shows nothing.
            if (self.shuffled or self.node.promises.endless) and not is_sliver(request):
                self.reader.runtime.reached[self.node.number] = "anywhere"

        try:
            while True:
                start_more()
                if not started:
                    return
                yield started[0][0], runs(*started[0])
                started.popleft()[1].close()
        finally:
            for _, reading in started:
                reading.close()

    def _counted(self, reading: Reading, part: int) -> Iterator[Run]:
        runs, start = iter(reading), time.perf_counter()
        while True:
            with Busy(self.node.stage, lambda: f"reading {self.catalog.names[part]}"):
                run = next(runs, None)
            if run is None:
                return
            if count := len(run.values):
                self.meter.add(count, time.perf_counter() - start, run.nbytes)
                self._item_bytes = run.nbytes / count + _ITEM_OVERHEAD
                yield run
                start = time.perf_counter()

    def items(self, part: int, values: Any, seeds: Seeds, keys: Any) -> Items:
        """Samples of a part."""
        credits = np.full(len(seeds), self.node.number, np.int32) if self.node.number else None
        items = Items(values, seeds, self.labels(part, keys), None, credits)
        items.known_bytes = int(self._item_bytes * len(seeds)) if self.storage else 0
        return items

    def leave_editions(self, left: Leftovers) -> None:
        """Note the layout that this cycle's order was made for, and its editions if there are several."""
        left.records.append(
            ["order", carry_key(self.node, self.reader, "order"), [list(self.layout), self.editions[:-1]]]
        )

    @property
    def layout(self) -> Layout:
        """The layout that this cycle's order was made for."""
        reader = self.reader
        fact = reader.carry and reader.carry.facts.get(carry_key(self.node, reader, "order"))
        return Layout(*fact[0]) if fact else reader.layout

    def labels(self, part: int, keys: Any) -> Any:
        """The labels of samples with these keys."""
        return keys if isinstance(keys, np.ndarray) else list(zip(repeat(self.catalog.names[part]), keys))

    def lose(self, error: DataError, count: int) -> None:
        """Raise an error that ended a reading, or count its samples as skipped."""
        settle([(0, error)], 1, self.node.placement.on_error, self.meter, lost=count)

    def damaged(self, values: Any, run: Run) -> list[int]:
        """The numbers of the errors among some values of `run`, once they are raised or counted as skipped."""
        errors = [(n, value) for n, value in enumerate(values) if isinstance(value, DataError)] if run.damaged else []
        settle(errors, len(values), self.node.placement.on_error, self.meter)
        return [number for number, _ in errors]


def _editions_before(node: Node, reader: Reader) -> list[Edition]:
    if reader.carry is None:
        earlier = reader.history.before(history_key(node, reader, "editions"))
        return earlier[-1][0] if earlier else []
    fact = reader.carry.facts.get(carry_key(node, reader, "order"), [None, []])
    # While the rest is being dealt, the edition that it was left in is among them. Afterwards it is the reader's own.
    dealt_from = [reader.carry.editions[node.name]] if node.name in reader.carry.editions else []
    return [*fact[1], *(dealt_from or [node.edition or reader.runtime.edition(node.number)])]


def _split_at_damage(runs: Iterator[Run]) -> Iterator[Run]:
    """Split runs before their first error, so that what precedes it is delivered first."""
    for run in runs:
        first = run.damaged and next((n for n, v in enumerate(run.values) if isinstance(v, DataError)), 0)
        if first:
            yield Run(run.values[:first], run.keys[:first], 0, run.cursors[:first])
            run = Run(run.values[first:], run.keys[first:], 0, run.cursors[first:], True)
        yield run


def _attempt(start: Callable[[Request], Reading], request: Request) -> Reading:
    """The reading, or one that raises when its turn comes."""
    try:
        return start(request)
    except DataError as error:
        return Reading(_raising(error))


def _raising(error: DataError) -> Iterator[Run]:
    raise error
    yield
