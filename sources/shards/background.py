"""Small requests, many at a time, on threads that end as soon as they are idle."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

THREADS = 32
_BACKLOG = 4096


def concurrently(function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """Like `map`, a wave of items at a time, so that a caller who stops early wastes little."""
    if len(items) < 2:
        yield from map(function, items)
        return
    for start in range(0, len(items), THREADS):
        with ThreadPoolExecutor(THREADS, "shardline-index") as pool:
            wave = list(pool.map(function, items[start : start + THREADS]))
        yield from wave


class Hints:
    """Runs work that only saves time. Whoever needs the result repeats what was dropped or failed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queue: deque[Callable[[], object]] = deque()
        self._threads = 0

    def add(self, task: Callable[[], object], *, urgent: bool = False) -> None:
        with self._lock:
            if len(self._queue) >= _BACKLOG:
                return
            (self._queue.appendleft if urgent else self._queue.append)(task)
            if self._threads < THREADS:
                threading.Thread(target=self._work, name="shardline-index", daemon=True).start()
                self._threads += 1

    def clear(self) -> None:
        with self._lock:
            self._queue.clear()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    self._threads -= 1
                    return
                task = self._queue.popleft()
            with suppress(Exception):
                task()
