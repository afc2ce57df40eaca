"""The threads that read ahead, and the memory that a shuffle window takes from their heaps."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from shardline.sources.threads import trim_heaps

READER = "shardline-read"
_TRIM_BYTES, _CHEAP_WINDOW_BYTES = 16 << 20, 64 << 20
_IDLE_SECONDS = 30


class Heaps:
    """Hands back the memory that a shuffle window of `window` items leaves when another thread takes over the reading.

    glibc gives each thread a heap of its own. The old thread's stays resident as its samples leave the window,
    while the new thread's fills, which would double the window's memory.

    Attributes:
        are_large: Whether the window is so large that a change of threads is worth avoiding.
    """

    def __init__(self) -> None:
        self.window = self._items_left = 0
        self._untrimmed, self.are_large = 0.0, False
        self._reader: threading.Thread | None = None

    def note(self, items: int, nbytes: float) -> None:
        """Hear of items that this thread has read."""
        self.are_large = self.window * nbytes > items * _CHEAP_WINDOW_BYTES if items else self.are_large
        before, self._reader = self._reader, threading.current_thread()
        # Living threads that take turns are lanes, each of which keeps to its heap.
        if before not in (None, self._reader) and not (_reads(before) and _reads(self._reader)):
            self._items_left = 2 * self.window  # By then, all that the other thread read is gone.
        if self._items_left > 0:
            self._items_left -= items
            self._untrimmed += nbytes
            if self._untrimmed >= _TRIM_BYTES and trim_heaps:
                self._untrimmed = 0
                trim_heaps(0)


def _reads(thread: threading.Thread | None) -> bool:
    return thread is not None and thread.name == READER and thread.is_alive()


Job = Callable[[], None]


class ReaderThreads:
    """Runs each job on a thread. Behind a large window, a thread waits a while for another, and so keeps its heap."""

    def __init__(self, heaps: Heaps) -> None:
        self._heaps = heaps
        self._idle: dict[threading.Thread, SimpleQueue[Job | None]] = {}

    def run(self, job: Job) -> threading.Thread:
        """Start `job`, and say on which thread."""
        with suppress(KeyError):
            while not (idle := self._idle.popitem())[0].is_alive():  # A forked process has none of the threads.
                pass
            idle[1].put(job)
            return idle[0]
        jobs = SimpleQueue[Job | None]()
        jobs.put(job)
        thread = threading.Thread(target=self._serve, args=(jobs, self._idle), name=READER, daemon=True)
        thread.start()
        return thread

    def _serve(self, jobs: SimpleQueue[Job | None], idle: dict[threading.Thread, SimpleQueue[Job | None]]) -> None:
        """Whoever takes a thread out of `idle` owes it a job, or None."""
        job, thread = jobs.get(), threading.current_thread()
        while job:
            job()
            job, idle[thread] = None, jobs
            with suppress(Empty):
                job = jobs.get(timeout=_IDLE_SECONDS * (self._heaps.are_large and idle is self._idle))
                continue
            if idle.pop(thread, None) is None:
                job = jobs.get()

    def dismiss(self) -> list[threading.Thread]:
        """End the idle threads, which are returned. The others end with their jobs."""
        idle, self._idle, ending = self._idle, {}, []
        with suppress(KeyError):
            while True:
                thread, jobs = idle.popitem()
                jobs.put(None)
                ending.append(thread)
        return ending
