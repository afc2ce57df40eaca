"""Run tasks on this machine's cores. The caller is one of the workers, so short work ends before the others start."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from shardline.sources.cores import allowed_cores, quota
from shardline.sources.errors import UsageError
from shardline.sources.threads import join
from shardline.tools.jobs.batch import Batch, Outcome, attempt
from shardline.tools.jobs.progress import LISTENER
from shardline.workers.launch import Workers
from shardline.workers.wire import pack


class Processes:
    """Workers that last for one batch."""

    def __init__(self, workers: int | None) -> None:
        self._workers = workers

    def run(self, batch: Batch) -> None:
        others = min(self._workers or math.ceil(min(allowed_cores(), quota())), len(batch.waiting)) - 1
        helpers = _Helpers(batch)
        try:
            if others > 0:
                helpers.start(others)
            while (number := batch.take()) is not None:
                token = LISTENER.set(partial(batch.meter.update, number))
                try:
                    batch.finish(number, Outcome(batch.function(batch.tasks[number]), None, []))
                finally:
                    LISTENER.reset(token)
            helpers.wait()
        finally:
            helpers.close()

    def close(self) -> None:
        """Nothing outlasts a batch."""


class _Helpers:
    """The other processes, each fed by a thread of this one."""

    def __init__(self, batch: Batch) -> None:
        self._batch, self._threads = batch, list[threading.Thread]()
        self._workers = Workers("this job", "Run the same job again to continue it, perhaps with fewer workers.")
        self._change = threading.Condition()
        self._busy = 0
        self._failure: BaseException | None = None

    def start(self, count: int) -> None:
        try:
            set_up = pack(partial(_set_up, self._batch.function))
        except Exception as error:
            raise UsageError(f"The job cannot be sent to worker processes: {error}. Pass workers=1.") from error
        self._workers.start(count, set_up)
        for worker in range(count):
            self._threads.append(
                threading.Thread(target=self._feed, args=(worker,), name="shardline-task", daemon=True)
            )
            self._threads[-1].start()

    def _feed(self, worker: int) -> None:
        batch = self._batch
        try:
            self._workers.call(worker, [()])  # A task is taken only once its worker has started.
            while True:
                with self._change:
                    if (number := batch.take()) is None:
                        return
                    self._busy += 1
                outcome = self._workers.call(worker, [(batch.tasks[number],)], partial(batch.meter.update, number))
                batch.finish(number, outcome)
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

    def close(self) -> None:
        self._batch.waiting.clear()
        self._workers.close()
        join(self._threads, threading.TIMEOUT_MAX / 2)


def _set_up(function: Callable[[Any], Any], _: int, send: Callable[[float], None]) -> Callable[[Any], Outcome | None]:
    """In a worker: gives the function that runs a request's task, if it has one."""
    due = 0.0

    def listener(share: float) -> None:
        nonlocal due
        if (now := time.monotonic()) >= due:
            due = now + 0.2
            send(float(share))

    LISTENER.set(listener)
    return lambda request: attempt(function, *request) if request else None
