"""A runtime's counts as one flat array, the form in which they cross from DataLoader workers."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import get_worker_info

from shardline.engine.assembly import Assembly
from shardline.stages.core.runtime import Runtime, walk

_METERED = ("items", "nbytes", "busy", "blocked", "skips")
_STORED = ("bytes", "requests", "retries", "cache_hits", "cache_misses")
COLUMNS = (*_METERED, *_STORED)
# A DataLoader's worker is not the training loop, so its two times are kept apart.
TIMES = ("waited", "consumed", "workers_waited", "workers_consumed")


def size(assembly: Assembly) -> int:
    """The length of the array: `TIMES`, then `COLUMNS` for each stage."""
    return len(TIMES) + len(COLUMNS) * len(walk(assembly.bound))


def read(runtime: Runtime) -> NDArray[np.float64]:
    """The counts so far."""
    times = [runtime.waited, runtime.consumed]
    counts = [*times, 0, 0] if get_worker_info() is None else [0, 0, *times]
    for number, meter in enumerate(runtime.meters):
        storage = runtime.storages.get(number)
        counts += [getattr(meter, name) for name in _METERED]
        counts += [storage.counters[name] if storage else 0 for name in _STORED]
    return np.array(counts, float)


def column(counts: NDArray[np.float64], name: str) -> NDArray[np.float64]:
    """One of `COLUMNS`, for each stage."""
    return counts[len(TIMES) :].reshape(-1, len(COLUMNS))[:, COLUMNS.index(name)]
