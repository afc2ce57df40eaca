"""Run tasks on this machine's cores.

The caller is one of the workers, so short work ends before the others have started. They are fresh interpreters,
which need no `__main__` guard and never load torch. Each ends as soon as its standard input closes.
"""

from __future__ import annotations

import math
import os
import pickle
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, BinaryIO, cast

import cloudpickle

from shardline.sources.cores import quota
from shardline.sources.errors import UsageError, WorkerError
from shardline.tools.jobs.batch import Batch, Outcome, attempt
from shardline.tools.jobs.progress import LISTENER

_START = "import sys; sys.path[:] = {path!r}; from shardline.tools.jobs.processes import serve; serve({end})"
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


def _cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(allowed, quota()))


def _send(line: socket.socket, value: Any) -> None:
    line.sendall(cloudpickle.dumps(value))


class _Worker:
    """The caller's end of one process."""

    def __init__(self) -> None:
        self._line, theirs = socket.socketpair()
        self._replies = self._line.makefile("rb")
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _START.format(path=[str(entry) for entry in sys.path], end=theirs.fileno())],
                stdin=subprocess.PIPE,
                env=os.environ | _ONE_THREAD,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is the caller's to handle
            )

    def call(self, request: bytes, listener: Callable[[float], None]) -> Outcome:
        try:
            self._line.sendall(request)
            while isinstance(reply := pickle.load(self._replies), float):
                listener(reply)
        except (EOFError, ConnectionError, pickle.UnpicklingError):
            raise WorkerError(
                f"A worker process died with status {self.process.wait()}. If it was -9, memory may have run out: "
                "use fewer workers. Run the same job again to continue it."
            ) from None
        return cast(Outcome, reply)

    def close(self) -> None:
        self.process.kill()
        self.process.communicate()
        self._replies.close()
        self._line.close()


class Processes:
    """Workers that last for one batch."""

    def __init__(self, workers: int | None) -> None:
        self._workers = workers

    def run(self, batch: Batch) -> None:
        others = min(self._workers or _cores(), len(batch.waiting)) - 1
        try:
            function = cloudpickle.dumps(batch.function) if others > 0 else b""
        except Exception as error:
            raise UsageError(f"The job cannot be sent to worker processes: {error}. Pass workers=1.") from error
        crew = _Crew(batch)
        try:
            for _ in range(others):
                crew.hire(function)
            while (number := batch.take()) is not None:
                token = LISTENER.set(partial(batch.meter.update, number))
                try:
                    batch.finish(number, Outcome(batch.function(batch.tasks[number]), None, []))
                finally:
                    LISTENER.reset(token)
            crew.wait()
        finally:
            crew.dismiss()

    def close(self) -> None:
        """Nothing outlasts a batch."""


class _Crew:
    """The other processes, each fed by a thread of this one."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._members: list[tuple[_Worker, threading.Thread]] = []
        self._change = threading.Condition()
        self._busy = 0
        self._failure: BaseException | None = None

    def hire(self, function: bytes) -> None:
        worker = _Worker()
        thread = threading.Thread(target=self._feed, args=(worker, function), name="shardline-task", daemon=True)
        thread.start()
        self._members.append((worker, thread))

    def _feed(self, worker: _Worker, function: bytes) -> None:
        batch = self._batch
        try:
            if error := worker.call(pickle.dumps(function), lambda share: None).error:
                raise error
            while True:
                with self._change:
                    if (number := batch.take()) is None:
                        return
                    self._busy += 1
                request = cloudpickle.dumps(batch.tasks[number])
                batch.finish(number, worker.call(request, partial(batch.meter.update, number)))
                with self._change:
                    self._busy -= 1
                    self._change.notify()
        except BaseException as error:
            with self._change:
                self._failure = self._failure or error
                batch.waiting.clear()
                self._change.notify()

    def wait(self) -> None:
        with self._change:
            self._change.wait_for(lambda: self._failure or not self._busy)
            if self._failure:
                raise self._failure

    def dismiss(self) -> None:
        self._batch.waiting.clear()
        for worker, _ in self._members:
            worker.process.kill()
        for worker, thread in self._members:
            thread.join()
            worker.close()


def serve(end: int) -> None:
    """A worker: load the function, then run the tasks that come."""
    threading.Thread(target=_follow_caller, daemon=True).start()
    line = socket.socket(fileno=end)
    requests, due = cast(BinaryIO, line.makefile("rb")), 0.0

    def listener(share: float) -> None:
        nonlocal due
        if (now := time.monotonic()) >= due:
            due = now + 0.2
            _send(line, float(share))

    LISTENER.set(listener)
    with suppress(EOFError, ConnectionError, pickle.UnpicklingError):
        loaded = attempt(pickle.loads, pickle.load(requests))
        _send(line, loaded._replace(result=None))
        while True:
            _send(line, attempt(loaded.result, pickle.load(requests)))


def _follow_caller() -> None:
    os.read(0, 1)
    os._exit(1)
