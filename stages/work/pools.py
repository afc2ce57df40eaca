"""The pools of `parallel`, and the choice between them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

from shardline.sources.errors import WorkerError
from shardline.stages.core.items import Items
from shardline.stages.work.program import PART, Outcome, Program, Runner
from shardline.stages.work.room import Slabs

if TYPE_CHECKING:
    from shardline.stages.core.stage import PipelineStage
    from shardline.stages.parallel import Parallel
    from shardline.stages.work.sample_stage import SampleStage

Job = Callable[[int], None]
"""Work for a pool's thread, which passes its own number."""


class Pool:
    """`size` threads that take jobs in order. A failure of the pool itself fails every task at once."""

    def __init__(self, size: int, prepare: Job) -> None:
        self.size = size
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        self._changed = threading.Condition()
        self._failure: BaseException | None = None
        self._threads = [
            threading.Thread(target=self._serve, args=(number, prepare), name="shardline-work", daemon=True)
            for number in range(size)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, program: Program, items: Items) -> Future[Outcome]:
        """Start a task."""
        raise NotImplementedError

    def depth(self, program: Program) -> int:
        """How many whole batches must be under way to keep every worker busy."""
        return 2 * self.size

    def wait(self, task: Future[Outcome]) -> None:
        """Wait until the task is done, or raise the pool's failure."""
        with self._changed:
            self._changed.wait_for(lambda: self._failure or task.done())
            if self._failure:
                raise self._failure

    def fail(self, error: BaseException) -> None:
        """Make every wait raise `error`."""
        with self._changed:
            self._failure = self._failure or error
            self._changed.notify_all()

    def close(self) -> None:
        """Drop the queued jobs and end the threads. One that is stuck in user code is left behind."""
        self.fail(WorkerError("The pipeline was closed while it was being read."))
        try:
            while True:
                self._jobs.get_nowait()
        except Empty:
            for _ in self._threads:
                self._jobs.put(None)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(5 / self.size)

    def _deliver(self, task: Future[Outcome], outcome: Outcome) -> None:
        task.set_result(outcome)
        with self._changed:
            self._changed.notify_all()

    def _serve(self, number: int, prepare: Job) -> None:
        try:
            prepare(number)
            while job := self._jobs.get():
                job(number)
                del job
        except BaseException as error:
            self.fail(error)


class Threads(Pool):
    """Runs tasks in this process. The members of one batch are spread over all the threads."""

    def __init__(self, parallel: Parallel, runner: Runner) -> None:
        self._runner, self._parts = runner, 1
        super().__init__(parallel.size(), parallel.initialise)

    def depth(self, program: Program) -> int:
        return -(-2 * self.size // self._parts)

    def submit(self, program: Program, items: Items) -> Future[Outcome]:
        task: Future[Outcome] = Future()
        runner = self._runner
        if not program.inner or len(items) > 1:
            self._parts = 1
            self._jobs.put(lambda _: self._deliver(task, runner.run(program, items)))
            return task
        (group,), rooms = items.values, runner.rooms(items)
        step = min(max(len(group) // (2 * self.size), 4), PART)
        starts, lock = range(0, len(group), step), threading.Lock()
        parts: dict[int, Outcome] = {}
        # The encoded samples are to be freed part by part, so only the parts may refer to them.
        items, self._parts = items.holding([None]), len(starts)

        def work(start: int, members: Items, _: int) -> None:
            outcome = runner.steps(program, program.inner, members, rooms[0], start)
            with lock:
                parts[start] = outcome
                last = len(parts) == len(starts)
            if last:
                self._deliver(task, runner.finish(program, items, rooms, [[parts[at] for at in starts]]))

        for start in starts:
            self._jobs.put(partial(work, start, group[start : start + step]))
        return task


class Pools:
    """A pipeline's pools: of threads, of processes, or one of each, started when first needed."""

    def __init__(self, stages: Sequence[PipelineStage], slabs: Slabs) -> None:
        self._stages, self._slabs = stages, slabs
        self._threads: Threads | None = None
        self._processes: Any = None

    def get(self, parallel: Parallel, stages: Sequence[SampleStage]) -> Pool:
        """The pool for a program of these stages."""
        if parallel.wants_processes(stages):
            from shardline.stages.work.processes import Processes

            self._processes = self._processes or Processes(parallel, self._stages)
            pool: Pool = self._processes
            return pool
        self._threads = self._threads or Threads(parallel, Runner(self._stages, self._slabs, seeds_globals=False))
        return self._threads

    def refresh(self) -> None:
        """Before a pass: drop workers whose copy of the user's functions is out of date."""
        if self._processes and self._processes.outdated():
            self._processes.close()
            self._processes = None

    def close(self) -> None:
        """End every thread and process."""
        pools, self._threads, self._processes = (self._threads, self._processes), None, None
        for pool in pools:
            if pool:
                pool.close()
