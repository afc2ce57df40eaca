"""How far a job has come."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import NamedTuple


class Progress(NamedTuple):
    """One step of a job: `done` of `total`, in `unit`. `rate` is per second, and leaves out resumed work."""

    action: str
    unit: str
    done: float
    total: float
    rate: float

    @property
    def seconds_left(self) -> float | None:
        return (self.total - self.done) / self.rate if self.rate else None


Report = Callable[[Progress], None]
LISTENER: ContextVar[Callable[[float], None]] = ContextVar("listener", default=lambda share: None)


def reached(share: float) -> None:
    """Say what share of the running task is done."""
    LISTENER.get()(share)


class Meter:
    """Adds up the progress of tasks, from any thread."""

    def __init__(self, report: Report | None, action: str, unit: str, weights: Sequence[float], resumed: float) -> None:
        self._report, self._action, self._unit, self._weights, self._resumed = report, action, unit, weights, resumed
        self._total, self._done = sum(weights), 0.0
        self._shares = [0.0] * len(weights)
        self._start, self._lock = time.monotonic(), threading.Lock()

    def update(self, task: int, share: float) -> None:
        if self._report is None:
            return
        with self._lock:
            self._done += (share - self._shares[task]) * self._weights[task]
            self._shares[task] = share
            rate = self._done / max(time.monotonic() - self._start, 1e-6)
            done = min(round(self._resumed + self._done, 6), self._total)
            self._report(Progress(self._action, self._unit, done, self._total, rate))
