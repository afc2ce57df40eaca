"""Interrupt another thread's blocking I/O, so that closing never waits for a server."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from shardline.sources.errors import UsageError

_current: ContextVar[Cancel | None] = ContextVar("shardline_cancel", default=None)


class Cancelled(UsageError):
    """The stream or its storage was closed during a read."""

    def __init__(self, message: str = "The stream was closed while it was being read.") -> None:
        super().__init__(message)


class Cancel:
    """Inside `with cancel:`, this thread's waits end with `Cancelled` once any thread calls `set()`."""

    def __init__(self) -> None:
        self.is_set = False
        self._lock = threading.RLock()  # the garbage collector may close a stream on any thread
        self._interrupt: Callable[[], object] | None = None

    def set(self) -> None:
        with self._lock:
            self.is_set = True
            if self._interrupt is not None:
                self._interrupt()

    def arm(self, interrupt: Callable[[], object] | None) -> None:
        with self._lock:
            self._interrupt = interrupt
            if self.is_set and interrupt is not None:
                interrupt()

    def __enter__(self) -> None:
        self._outer = _current.set(self)

    def __exit__(self, *_: object) -> None:
        _current.reset(self._outer)


class Interruptible:
    """Marks a blocking call that `interrupt`, called from another thread, brings to an end."""

    def __init__(self, interrupt: Callable[[], object]) -> None:
        self._cancel, self._interrupt = _current.get(), interrupt

    def __enter__(self) -> None:
        check()
        if self._cancel is not None:
            self._cancel.arm(self._interrupt)

    def __exit__(self, *_: Any) -> None:
        if self._cancel is not None:
            self._cancel.arm(None)
            check()


def check() -> None:
    cancel = _current.get()
    if cancel is not None and cancel.is_set:
        raise Cancelled from None


def sleep(seconds: float) -> None:
    if _current.get() is None:
        time.sleep(seconds)
        return
    woken = threading.Event()
    with Interruptible(woken.set):
        woken.wait(seconds)
