"""Keep what was costly to make, within a budget, and make it once however many threads ask."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

from shardline.sources.storage.turns import waiting

T = TypeVar("T")

_OVERHEAD = 1024  # what Python spends on an entry and its key


class Recent:
    """The most recently used values, up to `budget` bytes by their `nbytes`. The latest stays, however large."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self.clear()

    def clear(self) -> None:
        """Start afresh, as a forked child must: it has its parent's locks, but not the threads that hold them."""
        self._lock, self._bytes = threading.Lock(), 0
        self._values: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._coming: dict[Hashable, threading.Event] = {}

    def get(self, key: Hashable, build: Callable[[], T]) -> T:
        """The value under `key`. If `build` fails, one of the threads that waited for it tries again."""
        while True:
            with self._lock:
                if key in self._values:
                    self._values.move_to_end(key)
                    return cast(T, self._values[key][0])
                if (coming := self._coming.get(key)) is None:
                    done = self._coming[key] = threading.Event()
                    break
            with waiting():
                coming.wait()
        try:
            self._keep(key, value := build())
            return value
        finally:
            self._coming.pop(key, None)
            done.set()

    def _keep(self, key: Hashable, value: Any) -> None:
        size = int(len(value) if isinstance(value, bytes) else getattr(value, "nbytes", 0)) + _OVERHEAD
        with self._lock:
            self._values[key] = value, size
            self._bytes += size
            while self._bytes > self._budget and len(self._values) > 1:
                self._bytes -= self._values.popitem(last=False)[1][1]
