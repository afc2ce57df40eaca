"""Run tasks on a Ray cluster."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from shardline.sources.errors import WorkerError
from shardline.sources.extras import require
from shardline.tools.jobs.batch import Batch, Outcome, attempt
from shardline.workers.actors import connect

_RETRIES = 5  # of a task whose worker or node died


class Cluster:
    """Uses the caller's connection to Ray, or makes one to a running cluster. It never starts a cluster."""

    def __init__(self, workers: int | None) -> None:
        self._ray, self._workers = require("ray", "ray"), workers
        self._connected = False

    def run(self, batch: Batch) -> None:
        self._connected |= connect()
        ray = self._ray
        remote, function = ray.remote(max_retries=_RETRIES)(_attempt_in), ray.put(batch.function)
        running: dict[Any, int] = {}
        try:
            while running or batch.waiting:
                # Twice the cores, so that an autoscaler sees demand.
                most = self._workers or 2 * int(ray.cluster_resources().get("CPU", 0)) + 2
                while len(running) < most and (number := batch.take()) is not None:
                    running[remote.remote(os.getcwd(), function, batch.tasks[number])] = number
                for done in ray.wait(list(running), timeout=5)[0]:
                    batch.finish(running.pop(done), ray.get(done))
        except ray.exceptions.RayError as error:
            cause = str(error).strip().splitlines() or [type(error).__name__]
            raise WorkerError(f"A task failed on Ray: {cause[-1]} Run the same job again to continue it.") from error
        finally:
            for task in running:
                ray.cancel(task, force=True)

    def close(self) -> None:
        if self._connected:
            self._ray.shutdown()


def _attempt_in(folder: str, function: Callable[[Any], Any], task: Any) -> Outcome:
    """Run a task where the caller is, so that a relative path names the same file on a shared disk."""
    before = os.getcwd()
    with suppress(OSError):  # a job on remote URLs needs no shared disk
        os.chdir(folder)
    try:
        return attempt(function, task)
    finally:
        os.chdir(before)
