"""Where a program runs: in the caller, on threads, or in worker processes. All keep one protocol."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, cast

import numpy as np

from shardline.engine.planning.plan import Plan, Pool
from shardline.engine.running.flows import Elsewhere
from shardline.engine.running.program import SLICE, Outcome, Program, Runner
from shardline.engine.running.watchdog import Watchdog, hang_seconds
from shardline.sources.errors import UsageError, WorkerError
from shardline.sources.storage import lending
from shardline.sources.storage.cancel import Cancelled
from shardline.sources.threads import join
from shardline.stages.base.buffers import BufferPool
from shardline.stages.base.items import Items
from shardline.stages.parallel import Parallel
from shardline.workers.launch import Workers
from shardline.workers.wire import Portable, pack, private_copy

_MOST_COPIED = 64 << 20  # The caller makes no copy of stages that hold more bytes.

Job = Callable[[int], None]
"""Work for a pool's thread, which passes its own number."""


class Task:
    """A program that was submitted. It has its `outcome` once it is done."""

    def __init__(self, outcome: Outcome | None = None) -> None:
        self.outcome = outcome
        self.unclaimed: list[tuple[Program, Items]] = []

    def claim(self) -> list[tuple[Program, Items]]:
        """Its work, for the first thread that asks. Others get an empty list."""
        with suppress(IndexError):
            return [self.unclaimed.pop()]
        return []


class Executor:
    """Runs programs on `size` workers. This one has none, and runs each at once in the caller."""

    size = 0

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def submit(self, program: Program, items: Items) -> Task:
        """Start a task."""
        if program.origins is None:
            return Task(self._runner.run(program, items))
        # What a task has left waits for its turn, so that one generator ends before the next begins.
        (task := Task()).unclaimed.append((program, items))
        return task

    def result(self, task: Task) -> Outcome:
        """Wait for the task's outcome. If the executor itself fails, that is raised for every task."""
        for request in task.claim():
            task.outcome = self._runner.run(*request)
        return cast(Outcome, task.outcome)

    def batches_ahead(self) -> int:
        """How many whole batches must be under way to keep every worker busy."""
        return 2 * self.size

    def most_items(self, program: Program) -> float | None:
        """How many of a program's items may be under way, if the executor has a budget of its own."""
        return None

    def close(self) -> None:
        """Drop the tasks, and end the workers."""


class _Pool(Executor):
    """`size` threads that take jobs in order."""

    def __init__(self, size: int, prepare: Job) -> None:
        self.size, self._jobs, self._changed = size, SimpleQueue[Job | None](), threading.Condition()
        self.failure: BaseException | None = None
        self._threads = [
            threading.Thread(target=self._serve, args=(number, prepare), name="shardline-work", daemon=True)
            for number in range(size)
        ]

    def start(self) -> None:
        """Start the workers. Even if that is interrupted, `close` ends them."""
        for thread in self._threads:
            thread.start()

    def result(self, task: Task) -> Outcome:
        with self._changed:
            self._changed.wait_for(lambda: self.failure or task.outcome)
            if self.failure:
                raise self.failure
        return super().result(task)

    def close(self) -> None:
        self._fail(WorkerError("The pipeline was closed while it was being read."))
        with suppress(Empty):
            while True:
                self._jobs.get_nowait()
        for _ in self._threads:
            self._jobs.put(None)
        join(self._threads, 5)  # One that is stuck in user code is left behind.

    def _fail(self, error: BaseException) -> None:
        with self._changed:
            self.failure = self.failure or error
            self._changed.notify_all()

    def _deliver(self, task: Task, outcome: Outcome) -> None:
        with self._changed:
            task.outcome = outcome
            self._changed.notify_all()

    def _serve(self, number: int, prepare: Job) -> None:
        try:
            prepare(number)
            while job := self._jobs.get():
                job(number)
                del job
        except BaseException as error:
            self._fail(error)


class Threads(_Pool):
    """Runs tasks in this process. The members of one batch are spread over all the threads."""

    def __init__(self, size: int, parallel: Parallel, runner: Runner) -> None:
        super().__init__(size, parallel.initialise)
        self._runner, self._slices = runner, 1

    def batches_ahead(self) -> int:
        return -(-2 * self.size // self._slices)

    def close(self) -> None:
        self._fail(WorkerError("The pipeline was closed while it was being read."))
        self._runner.turns.close()
        super().close()

    def _serve(self, number: int, prepare: Job) -> None:
        with suppress(Cancelled), self._runner.turns.closable():  # User code may be reading a lazy file.
            super()._serve(number, prepare)

    def submit(self, program: Program, items: Items) -> Task:
        task, runner = Task(), self._runner
        if not program.member_calls or len(items) > 1 or program.waits:
            self._slices = 1
            self._jobs.put(lambda _: self._deliver(task, runner.run(program, items)))
            return task
        (group,), buffers = items.values, runner.buffers(program, items)
        # Images that go straight into their batch need no cache. Each slice must take the GIL, so those have few.
        direct = program.member_calls[0].in_batch
        step = max(-(-len(group) // self.size) if direct else min(len(group) // (2 * self.size), SLICE), 4)
        starts, lock, slices = range(0, len(group), step), threading.Lock(), dict[int, Outcome]()
        # The encoded samples are to be freed slice by slice, so only the jobs may refer to them.
        items, self._slices = items.holding([None]), len(starts)

        def work(start: int, members: Items, _: int) -> None:
            outcome = runner.calls(program, program.member_calls, members, None, buffers[0], start)
            with lock:
                slices[start] = outcome
                last = len(slices) == len(starts)
            if last:
                self._deliver(task, runner.finish(program, items, buffers, [[slices[at] for at in starts]]))

        for start in starts:
            self._jobs.put(partial(work, start, group[start : start + step]))
        return task


class Remote(_Pool):
    """A pool whose workers are other processes, each with a copy of the stages. So many `threads` talk to them."""

    def __init__(self, threads: int, parallel: Parallel, plan: Plan, pool: Pool) -> None:
        super().__init__(threads, lambda number: None)
        needed = plan.numbers_in(pool)
        stages = [stage if number in needed else None for number, stage in enumerate(plan.stages)]
        self._set_up, self._digest = partial(_Serving, stages, parallel, hang_seconds(plan.stages)), b""
        self.size, self.pass_number = plan.workers, 0

    def _pickled(self) -> tuple[list[Any], bytes]:
        try:
            pieces, digest = pack(self._set_up), hashlib.sha1(usedforsecurity=False)
        except Exception as error:
            raise UsageError(
                f"The stages before parallel() cannot be sent to worker processes: {error}. Open files, locks and "
                'connections in parallel(init=...) instead, or pass mode="threads".'
            ) from error
        for piece in pieces:
            digest.update(piece.raw() if hasattr(piece, "raw") else piece)
        return pieces, digest.digest()

    def outdated(self) -> bool:
        """Whether the user's functions, or the values that they use, differ from the workers' copy."""
        return self.failure is not None or self._pickled()[1] != self._digest

    def _received(self, outcome: Outcome, number: int) -> Outcome:
        """An outcome that has come from the worker with this number, made fit for this process."""
        lending.add_traffic(outcome.traffic)
        outcome.rests[:] = [
            rest._replace(flow=rest.flow._replace(worker=number)) if isinstance(rest.flow, Elsewhere) else rest
            for rest in outcome.rests
        ]
        for report in outcome.reports:
            report.faults[:] = [fault._replace(error=fault.error.rebuilt()) for fault in report.faults]  # type: ignore[attr-defined]
        return outcome


class Processes(Remote):
    """Runs each task in a worker process, behind a thread of this one.

    The workers need seconds to start. Meanwhile the caller does each task that it would wait for, on its own copy of
    the stages, unless the user has asked for processes or has an `init` for them.
    """

    def __init__(self, parallel: Parallel, plan: Plan) -> None:
        super().__init__(plan.workers, parallel, plan, "processes")
        self._may_stand_in = parallel.mode == "auto" and parallel.init is None
        self._stand_in: tuple[Runner, Watchdog] | None = None
        self._workers = Workers("parallel()", "To find the cause, run without parallel().", self._fail)
        self._turns = [threading.Lock() for _ in range(self.size)]

    def start(self) -> None:
        pieces, self._digest = self._pickled()
        self._workers.start(self.size, pieces, imports=["torch"])  # Its generator is seeded for user code.
        super().start()
        if self._may_stand_in and sum(memoryview(piece).nbytes for piece in pieces) <= _MOST_COPIED:
            with suppress(Exception):  # Without a copy, the caller waits.
                stages, _, seconds = private_copy(self._set_up).args
                self._stand_in = Runner(stages, BufferPool(), seeds_globals=True), Watchdog(stages, seconds)
                self._stand_in[1].start()

    def _stand_down(self) -> None:
        stand_in, self._stand_in = self._stand_in, None
        if stand_in:
            stand_in[1].stop()

    def result(self, task: Task) -> Outcome:
        if self._workers.started.is_set():
            self._stand_down()
        if (stand_in := self._stand_in) and _is_like_a_worker():
            for request in task.claim():
                task.outcome = stand_in[0].run(*request)
        return super().result(task)

    def submit(self, program: Program, items: Items) -> Task:
        task = Task()
        task.unclaimed.append((program._replace(pass_number=self.pass_number), items))
        self._jobs.put(partial(self._call, task))
        return task

    def _call(self, task: Task, number: int) -> None:
        self._workers.started.wait()
        if not (request := task.claim()):
            return
        if isinstance(flow := request[0][0].flow, Elsewhere) and flow.worker is not None:
            number = flow.worker  # A generator goes on where it was begun.
        try:
            with self._turns[number]:
                outcome: Outcome = self._workers.call(number, request)
        except UsageError as error:
            raise UsageError(f'{error} Try mode="threads".') from error.__cause__
        self._deliver(task, self._received(outcome, number))

    def close(self) -> None:
        self._fail(WorkerError("The pipeline was closed while it was being read."))
        self._workers.close()
        self._stand_down()
        super().close()


def _is_like_a_worker() -> bool:
    """Whether user code would behave on this thread as in a new process, and may seed the global generators."""
    import torch

    return (
        threading.current_thread() is threading.main_thread()
        and np.geterr() == {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"}
        and torch.is_grad_enabled()
        and not (torch.is_autocast_enabled() or torch.is_autocast_enabled("cpu"))
        and (torch.get_default_dtype(), torch.get_default_device().type) == (torch.float32, "cpu")
    )


class _Serving:
    """In a worker process: runs its tasks."""

    def __init__(self, stages: Sequence[Any], parallel: Parallel, seconds: float, number: int, _: object) -> None:
        Watchdog(stages, seconds).start()
        parallel.initialise(number)
        self._runner, self._pass_number = Runner(stages, BufferPool(), seeds_globals=True), -1

    def begin(self, program: Program) -> None:
        """Begin the program's pass, if that is a new one."""
        if program.pass_number > self._pass_number:
            self._pass_number = program.pass_number
            lending.begin_pass(self._runner)

    def __call__(self, request: tuple[Program, Items]) -> Outcome:
        self.begin(request[0])
        outcome = self._runner.run(*request)
        outcome.traffic = lending.take_traffic()
        for report in outcome.reports:
            report.faults[:] = [fault._replace(error=Portable.of(fault.error)) for fault in report.faults]  # type: ignore[arg-type]
        return outcome
