"""Reports work that has stood still for too long, with its stage, its sample and its stack.

The engine marks each piece of work with `Busy`, once for a chunk and with no clock. A thread looks at the
marks now and then, and one that it finds again, on the same sample, has stood still since.
"""

from __future__ import annotations

import math
import os
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from shardline.engine.running.counters import Meter
from shardline.sources.errors import ShardlineWarning
from shardline.sources.threads import join
from shardline.stages.base.items import describe
from shardline.stages.base.source import HANG_SECONDS, Source

_LOOKS = 5  # within the time allowed
_FRAMES, _LABELS = 12, 8

_marks: dict[int, Busy] = {}
os.register_at_fork(after_in_child=_marks.clear)


class Busy:
    """Marks the current thread as working for `stage`, in a `with` block that must not yield.

    `on` gives what it works on: the labels of some samples, or a phrase. Without it, the thread is only
    waiting for earlier stages.
    """

    __slots__ = ("on", "outer", "reported", "stage")

    def __init__(self, stage: object, on: Callable[[], Any] | None = None) -> None:
        self.stage, self.on, self.reported = stage, on, ""

    def __enter__(self) -> None:
        thread = threading.get_ident()
        self.outer = _marks.get(thread)
        _marks[thread] = self

    def __exit__(self, *_: object) -> None:
        if self.outer is None:
            _marks.pop(threading.get_ident(), None)
        else:
            _marks[threading.get_ident()] = self.outer


def hang_seconds(stages: Sequence[Any]) -> float:
    """The time that the sources among `stages` allow: the shortest that was chosen, or else the default."""
    times = {stage.hang_seconds for stage in stages if isinstance(stage, Source)}
    return min((seconds or math.inf for seconds in times - {HANG_SECONDS}), default=HANG_SECONDS)


class Watchdog:
    """Watches the work of `stages` in this process, from `start` until `stop`. It never interrupts any."""

    def __init__(self, stages: Sequence[Any], seconds: float, meters: Sequence[Meter] = ()) -> None:
        self._stages, self._seconds, self._meters = stages, seconds, meters
        self._running: tuple[threading.Thread, threading.Event] | None = None

    def start(self) -> None:
        """Start the thread, unless it runs or there is nothing to look for."""
        if self._running is None and self._seconds < threading.TIMEOUT_MAX:
            stopped = threading.Event()
            thread = threading.Thread(target=self._watch, args=(stopped,), name="shardline-watchdog", daemon=True)
            self._running = thread, stopped
            thread.start()

    def stop(self) -> None:
        """End the thread."""
        running, self._running = self._running, None
        if running:
            running[1].set()
            join(running[:1], 2)

    def _watch(self, stopped: threading.Event) -> None:
        ours = set(map(id, self._stages))
        # Looks are counted, not seconds, so that a process that was suspended is not taken for hung.
        looks: dict[tuple[Busy, str], int] = {}
        since: dict[tuple[Busy, str], float] = {}
        while not stopped.wait(self._seconds / _LOOKS):
            found = {(mark, self._subject(mark)): t for t, mark in _marks.copy().items() if id(mark.stage) in ours}
            looks = {work: looks.get(work, -1) + 1 for work in found}
            since = {work: since.get(work, time.monotonic()) for work in found}
            explained = any(mark.on and mark.reported == subject for mark, subject in found)
            for (mark, subject), thread in found.items():
                # A thread that waits is reported last, and only if none that works was.
                due = _LOOKS if mark.on else math.inf if explained else 2 * _LOOKS
                if looks[mark, subject] >= due and mark.reported != subject:
                    mark.reported = subject
                    _report(mark, subject, thread, time.monotonic() - since[mark, subject])

    def _subject(self, mark: Busy) -> str:
        """Words that change when the marked work moves on."""
        if mark.on is None:
            return f"{sum(meter.items + meter.skips for meter in self._meters)} items"
        labels = mark.on()
        if isinstance(labels, str):
            return labels
        named = [describe(label) for label in labels[:_LABELS] if label is not None]
        if len(named) <= 1:
            return f"on {named[0]}" if named else "before its first sample"
        more = f" and {len(labels) - _LABELS} more" * (len(labels) > _LABELS)
        return f"on one of these samples: {', '.join(named)}{more}"


def _report(mark: Busy, subject: str, thread: int, seconds: float) -> None:
    frame = sys._current_frames().get(thread)
    if frame is None:
        return
    # Without the lines of source, which may hold a credential.
    stack = [f"  {at.filename}:{at.lineno} in {at.name}" for at in traceback.extract_stack(frame, _FRAMES)]
    name = next((each.name for each in threading.enumerate() if each.ident == thread), thread)
    if mark.on:
        what = f"{mark.stage!r} seems to hang: it has spent over {seconds:,.1f} s {subject}"
    else:
        what = f"The pipeline seems to hang: no stage has finished an item for over {seconds:,.1f} s"
    message = (
        f"{what}. If that is expected, raise hang_seconds= on the source. "
        f"Thread {name} of process {os.getpid()} is here, innermost last:\n" + "\n".join(stack)
    )
    try:
        warnings.warn(message, ShardlineWarning, stacklevel=1)
    except ShardlineWarning:  # Warnings are errors, and nobody would catch one on this thread.
        print(message, file=sys.stderr, flush=True)
