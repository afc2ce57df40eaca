"""The tasks of one step of a job, and how one of them runs in another process."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from shardline.sources.errors import ShardlineWarning
from shardline.tools.jobs.progress import Meter
from shardline.workers.wire import Portable


class Outcome(NamedTuple):
    """A task's result or error, and the warnings that the user should see."""

    result: Any
    error: Portable | None
    warnings: list[str]


def attempt(function: Callable[[Any], Any], task: Any) -> Outcome:
    """Run a task in a worker."""
    result, failure = None, None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ShardlineWarning)
        try:
            result = function(task)
        except Exception as error:
            failure = Portable.of(error)
    return Outcome(result, failure, [str(w.message) for w in caught if w.category is ShardlineWarning])


class Batch:
    """Tasks, of which any thread may take the next from `waiting`."""

    def __init__(
        self,
        function: Callable[[Any], Any],
        tasks: Sequence[Any],
        waiting: Iterable[int],
        receive: Callable[[int, Any], object],
        meter: Meter,
    ) -> None:
        self.function, self.tasks, self.waiting, self.meter = function, tasks, deque(waiting), meter
        self._receive = receive

    def take(self) -> int | None:
        try:
            return self.waiting.popleft()
        except IndexError:
            return None

    def finish(self, number: int, outcome: Outcome) -> None:
        for message in outcome.warnings:
            warnings.warn(message, ShardlineWarning, stacklevel=2)
        if outcome.error is not None:
            raise outcome.error.rebuilt()
        self._receive(number, outcome.result)
        self.meter.update(number, 1.0)
