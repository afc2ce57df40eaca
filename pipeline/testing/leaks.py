"""The threads and processes that some code leaves behind."""

from __future__ import annotations

import os
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shardline.testing.subject import BrokenPromise

_GRACE_SECONDS = 3.0


@contextmanager
def nothing_left() -> Iterator[None]:
    """Fail if a thread or a process that the block started is still there a little after it."""
    threads, processes = set(threading.enumerate()), _descendants()
    yield
    deadline = time.monotonic() + _GRACE_SECONDS
    while left := [
        *(f"the thread {thread.name!r}" for thread in threading.enumerate() if thread not in threads),
        *(f"the process {pid}" for pid in _descendants() - processes),
    ]:
        if time.monotonic() > deadline:
            raise BrokenPromise(f"it left behind {', '.join(left)}")
        time.sleep(0.01)


def _descendants() -> set[int]:
    parents, found, generation = _parents(), set(), {os.getpid()}
    while generation := {pid for pid, parent in parents.items() if parent in generation}:
        found |= generation
    return found


def _parents() -> dict[int, int]:
    """The parent of every process that has not ended."""
    rows = []
    if Path("/proc/self/stat").exists():
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with suppress(OSError):
                rows.append([pid, *Path("/proc", pid, "stat").read_text(errors="replace").rpartition(")")[2].split()])
    else:
        with subprocess.Popen(["ps", "-A", "-o", "pid=,state=,ppid="], stdout=subprocess.PIPE, text=True) as ps:
            rows = [row for row in map(str.split, ps.communicate()[0].splitlines()) if int(row[0]) != ps.pid]
    return {int(row[0]): int(row[2]) for row in rows if len(row) > 2 and not row[1].startswith("Z")}
