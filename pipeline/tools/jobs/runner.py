"""The one way in which tools run their tasks."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from contextlib import closing
from typing import Any

from shardline.sources.errors import UsageError
from shardline.tools.jobs.batch import Batch
from shardline.tools.jobs.cluster import Cluster
from shardline.tools.jobs.processes import Processes
from shardline.tools.jobs.progress import Meter, Report


class Runner:
    """Runs tasks in processes or on Ray. A task may run twice, so it must give the same result each time."""

    def __init__(self, workers: int | None, ray: bool, progress: Report | None) -> None:
        if workers is not None and (not isinstance(workers, int) or workers < 1):
            raise UsageError(f"workers is a positive whole number, or None for every core, not {workers!r}.")
        self._pool = Cluster(workers) if ray else Processes(workers)
        self._progress = progress

    def each(
        self,
        function: Callable[[Any], Any],
        tasks: Sequence[Any],
        receive: Callable[[int, Any], object],
        action: str,
        *,
        samples: Sequence[int] | None = None,
        skip: Container[int] = (),
        here: bool = False,
    ) -> None:
        """Call `receive(n, function(tasks[n]))` for each task, in any order and on any thread.

        Args:
            function: Is pickled, as are the tasks and the results.
            tasks: Each stands for a shard.
            receive: Takes a result.
            action: Names this step in the progress.
            samples: How many each task has, if that is known.
            skip: The numbers of the tasks that an earlier run did.
            here: Run all in this process, which alone has the standard input.
        """
        weights = samples or [1] * len(tasks)
        resumed = sum(weight for number, weight in enumerate(weights) if number in skip)
        meter = Meter(self._progress, action, "samples" if samples else "shards", weights, resumed)
        batch = Batch(function, tasks, [n for n in range(len(tasks)) if n not in skip], receive, meter)
        if here:
            with closing(Processes(1)) as alone:
                alone.run(batch)
        elif batch.waiting:
            self._pool.run(batch)

    def map(self, function: Callable[[Any], Any], tasks: Sequence[Any], action: str, here: bool = False) -> list[Any]:
        """The results, in the order of the tasks."""
        results: list[Any] = [None] * len(tasks)
        self.each(function, tasks, results.__setitem__, action, here=here)
        return results

    def __enter__(self) -> Runner:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.close()
