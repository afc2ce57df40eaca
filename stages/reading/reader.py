"""What all of one lane's reads of one catalog have in common."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from itertools import repeat
from typing import Any, TypeVar

import numpy as np

from shardline.sources.catalog import Catalog, Reading, Run
from shardline.sources.errors import DataError
from shardline.sources.storage import Storage
from shardline.stages.core.context import Context
from shardline.stages.core.faults import OnError, handle
from shardline.stages.core.stage import PipelineStage
from shardline.stages.core.watchdog import Busy

Request = TypeVar("Request")

STRANDS = 4
"""How many parts a shuffled lane reads at once, where it must read each from end to end."""

_MOST_OPEN = 64
_ITEM_OVERHEAD = 200


class Reader:
    """Opens readings ahead, counts what they give, and applies `on_error` to what they lose."""

    def __init__(self, stage: PipelineStage, catalog: Catalog, storage: Storage | None, context: Context) -> None:
        self.catalog, self.context, self._storage = catalog, context, storage
        self._stage, self._meter = stage, context.runtime.meter(stage)
        self.on_error: OnError = "raise" if context.strict else context.on_error
        self._item_bytes = 0.0

    def item_bytes(self) -> float:
        """The memory that a recent sample took."""
        return self._item_bytes

    def ahead(
        self, requests: Iterator[Request], start: Callable[[Request], Reading], part: Callable[[Request], int]
    ) -> Generator[tuple[Request, Iterator[Run]], None, None]:
        """Each request with its runs. Later requests are started while the storage has room for them."""
        started: deque[tuple[Request, Reading]] = deque()
        storage, coming = self._storage, True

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
            with Busy(self._stage, lambda: f"reading {self.catalog.names[part]}"):
                run = next(runs, None)
            if run is None:
                return
            if count := len(run.values):
                self._meter.add(count, time.perf_counter() - start)
                self._meter.nbytes += run.nbytes
                self._item_bytes = run.nbytes / count + _ITEM_OVERHEAD
                yield run
                start = time.perf_counter()

    def labels(self, part: int, keys: Any) -> Any:
        """The labels of samples with these keys."""
        return keys if isinstance(keys, np.ndarray) else list(zip(repeat(self.catalog.names[part]), keys))

    def lose(self, error: DataError, count: int = 1) -> None:
        """Raise `error`, or count its samples as skipped."""
        handle(error, self.on_error, self._meter, count)

    def sound(self, values: Any, damaged: bool) -> list[int] | None:
        """The numbers of the values that are not errors, having dealt with those; None if all are sound."""
        if not damaged:
            self._meter.streak = 0
            return None
        kept = []
        for number, value in enumerate(values):
            if isinstance(value, DataError):
                self.lose(value)
            else:
                self._meter.streak = 0
                kept.append(number)
        return kept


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
