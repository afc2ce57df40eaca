"""Waiting for threads, and the memory that they leave."""

from __future__ import annotations

import ctypes
import threading
import time
from collections.abc import Iterable

trim_heaps = getattr(ctypes.CDLL(None), "malloc_trim", None)
"""glibc gives threads heaps of their own, which stay resident when they are freed. `trim_heaps(0)` hands that back."""


def join(threads: Iterable[threading.Thread], seconds: float) -> None:
    """Wait so long, in all, for the threads to end. Ctrl-C may have kept one from starting, and that is no error."""
    deadline = time.monotonic() + seconds
    for thread in threads:
        if thread.is_alive() and thread is not threading.current_thread():
            thread.join(max(deadline - time.monotonic(), 0))
