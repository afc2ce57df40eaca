"""What the engine counts for each stage, and the flat array in which counts cross from DataLoader workers."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

METERED = ("items", "nbytes", "busy", "blocked", "skips")
STORED = ("bytes", "requests", "retries", "cache_hits", "cache_misses")
COLUMNS = (*METERED, *STORED)
# A DataLoader's worker is not the training loop, so its two times are kept apart.
TIMES = ("waited", "consumed", "workers_waited", "workers_consumed")


@dataclass(eq=False)
class Meter:
    """One stage's totals in this process.

    Attributes:
        items: What the stage has given.
        nbytes: For a source, the bytes of those items.
        busy: Seconds of the stage's own work, summed over workers.
        blocked: Seconds for which the caller's thread waited for the stage's threads or processes.
        skips: Samples lost to errors that `on_error` let pass.
        streaks: Skips since the last success, by the part of the stage.
        last_skip: The message of the latest.
    """

    items: int = 0
    nbytes: int = 0
    busy: float = 0.0
    blocked: float = 0.0
    skips: int = 0
    streaks: dict[int, int] = field(default_factory=dict)
    last_skip: str = ""
    _lock: threading.RLock = field(default_factory=threading.RLock, repr=False)

    def add(self, items: int, busy: float, nbytes: int = 0) -> None:
        """Count finished work. The threads that read a source's lanes do so at once."""
        with self._lock:
            self.items += items
            self.busy += busy
            self.nbytes += nbytes


def array_size(stages: int) -> int:
    """The length of the array: `TIMES`, then `COLUMNS` for each stage."""
    return len(TIMES) + len(COLUMNS) * stages


def column(counts: NDArray[np.float64], name: str) -> NDArray[np.float64]:
    """One of `COLUMNS`, for each stage."""
    return counts[len(TIMES) :].reshape(-1, len(COLUMNS))[:, COLUMNS.index(name)]
