"""A pool of worker processes, each behind a thread of this one.

The training process has threads, so it is never forked. One fresh interpreter (see `worker`) loads the
user's functions and forks the workers, which share its memory and need no `__main__` guard.
"""

from __future__ import annotations

import hashlib
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from shardline.sources.errors import UsageError, WorkerError
from shardline.stages.core.items import Items
from shardline.stages.core.stage import PipelineStage
from shardline.stages.core.watchdog import hang_seconds
from shardline.stages.parallel import Parallel
from shardline.stages.work.pools import Pool
from shardline.stages.work.program import Outcome, Program
from shardline.stages.work.sample_stage import SampleStage
from shardline.stages.work.wire import Line, pack, rebuilt

_START = "import sys; sys.path[:] = {path!r}; from shardline.stages.work.worker import main; main({ends!r})"
# Each worker is one core's work, and thread pools would not survive the fork.
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES",
}


class Processes(Pool):
    """Runs each task in a worker process."""

    def __init__(self, parallel: Parallel, stages: Sequence[PipelineStage]) -> None:
        self._parallel, self._stages = parallel, stages
        load = self._load()
        self._digest = _digest(load)
        pairs = [socket.socketpair() for _ in range(parallel.size() + 1)]
        self._lifeline, *self._lines = (Line(ours) for ours, _ in pairs)
        ends = [theirs.fileno() for _, theirs in pairs]
        self._process = subprocess.Popen(
            [sys.executable, "-c", _START.format(path=[str(entry) for entry in sys.path], ends=ends)],
            stdin=subprocess.DEVNULL,
            env=os.environ | _ENVIRONMENT,
            pass_fds=ends,
            start_new_session=True,
        )
        for _, theirs in pairs:
            theirs.close()
        self._watcher = threading.Thread(target=self._watch, args=(load,), name="shardline-watch", daemon=True)
        super().__init__(len(self._lines), lambda number: None)
        self._watcher.start()

    def _load(self) -> list[Any]:
        """What the workers need: the per-sample stages that `parallel` covers, under their numbers."""
        covered = self._stages[: self._stages.index(self._parallel)]
        stages = [stage if isinstance(stage, SampleStage) and stage.pooled else None for stage in covered]
        try:
            return pack((stages, self._parallel, hang_seconds(self._stages)))
        except Exception as error:
            raise UsageError(
                f"The stages before parallel() cannot be sent to worker processes: {error}. Open files, locks and "
                'connections in parallel(init=...) instead, or pass mode="threads".'
            ) from error

    def outdated(self) -> bool:
        """Whether the user's functions, or the values that they use, differ from the workers' copy."""
        return self._failure is not None or _digest(self._load()) != self._digest

    def submit(self, program: Program, items: Items) -> Future[Outcome]:
        task: Future[Outcome] = Future()
        self._jobs.put(partial(self._call, task, [(program, items)]))
        return task

    def _call(self, task: Future[Outcome], request: list[Any], number: int) -> None:
        line = self._lines[number]
        try:
            pieces = pack(request.pop())
        except Exception as error:
            raise UsageError(f'A sample cannot be sent to a worker process: {error}. Try mode="threads".') from error
        try:
            line.send(pieces)
            del pieces
            outcome, tracebacks = line.receive()
        except (EOFError, OSError) as error:
            self._watcher.join(5)  # It learns how the worker ended.
            raise WorkerError("A worker process of parallel() went away.") from error
        if not isinstance(outcome, Outcome):
            raise rebuilt(outcome, tracebacks)
        for fault, text in zip((fault for report in outcome.reports for fault in report.faults), tracebacks):
            rebuilt(fault.error, text)
        self._deliver(task, outcome)

    def _watch(self, load: list[Any]) -> None:
        """Send the load, then wait for the first and only news: that something has died."""
        try:
            self._lifeline.send(load)
            load.clear()
            self.fail(rebuilt(*self._lifeline.receive()))
        except (EOFError, OSError, ValueError):
            self.fail(WorkerError("The process that starts the workers of parallel() died. Its output may say why."))

    def close(self) -> None:
        self.fail(WorkerError("The pipeline was closed while it was being read."))
        for line in (self._lifeline, *self._lines):
            with suppress(OSError):
                line.socket.shutdown(socket.SHUT_RDWR)
        try:
            # On seeing the lifeline close, it ends and reaps the workers; only while it starts is it deaf.
            self._process.wait(0.5)
        except subprocess.TimeoutExpired:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        super().close()
        self._watcher.join(5)
        for line in (self._lifeline, *self._lines):
            line.close()


def _digest(pieces: list[Any]) -> bytes:
    digest = hashlib.sha1(usedforsecurity=False)
    for piece in pieces:
        digest.update(piece.raw() if hasattr(piece, "raw") else piece)
    return digest.digest()
