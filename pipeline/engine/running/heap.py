"""Hands back the memory that a shuffle window leaves behind when another thread takes over the reading.

glibc gives each thread a heap of its own. The old thread's stays resident as its samples leave the window,
while the new thread's fills, which would double the window's memory.
"""

from __future__ import annotations

import ctypes
import threading

READER = "shardline-read"
_TRIM_BYTES = 16 << 20
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


class Heaps:
    """Watches which thread reads. `window` is the most items that a later stage holds."""

    def __init__(self) -> None:
        self.window = self._items_left = 0
        self._untrimmed = 0.0
        self._reader: threading.Thread | None = None

    def note(self, items: int, nbytes: float) -> None:
        """Hear of items that this thread has read."""
        before, self._reader = self._reader, threading.current_thread()
        # Living threads that take turns are lanes, each of which keeps to its heap.
        if before not in (None, self._reader) and not (_reads(before) and _reads(self._reader)):
            self._items_left = 2 * self.window  # By then, all that the other thread read is gone.
        if self._items_left > 0:
            self._items_left -= items
            self._untrimmed += nbytes
            if self._untrimmed >= _TRIM_BYTES and _trim:
                self._untrimmed = 0
                _trim(0)


def _reads(thread: threading.Thread | None) -> bool:
    return thread is not None and thread.name == READER and thread.is_alive()
