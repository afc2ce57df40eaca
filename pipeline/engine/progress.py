"""Passes over the data, and the rules by which the epoch and the position move."""

from __future__ import annotations

import os
import sys
import time
import weakref
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import get_worker_info

from shardline.engine.accounting import Rows, in_next_epoch, with_tally
from shardline.engine.consensus import compare_plans
from shardline.engine.driver import Driver
from shardline.engine.mailbox import Mailbox
from shardline.engine.operators.base import Operator
from shardline.engine.ordering.dealing import ENDLESS
from shardline.engine.planning.assembly import Assembly
from shardline.engine.planning.promises import EQUAL_STEPS, ONCE
from shardline.engine.running.chunks import END, After, Chunk
from shardline.engine.running.counters import array_size
from shardline.engine.running.runtime import Runtime
from shardline.engine.running.watchdog import Busy
from shardline.engine.state import State
from shardline.sources.errors import ShardlineError, StateError, UsageError
from shardline.sources.hashing import derive, digest
from shardline.sources.storage.commits import Commits
from shardline.stages import Shuffle
from shardline.stages.base.credits import Tally
from shardline.stages.base.items import as_list
from shardline.stages.base.source import Files
from shardline.stages.base.stage import walk
from shardline.stages.launchers import distributed
from shardline.stages.planned import is_planned

_POST_SECONDS = 0.5
# What a forked child has of its parent's passes. Closing or collecting it could wait for a lock for ever.
_inherited: list[object] = []


class Pass:
    """One pass from `start`, and how far the consumer has got: `taken` items into the current chunk."""

    def __init__(self, start: State, driver: Driver) -> None:
        self.start, self.passed, self.taken, self.running = start, start.steps, 0, True
        self.after: After | None = None
        self.operator: Operator | None = None
        self.countable_parts, self.is_over = "", False
        # What the earlier chunks count for, and the credits of the current one.
        self.tally = Tally(len(driver.runtime.stages))
        self.credits: Any = None

    def turn_to(self, chunk: Chunk) -> None:
        """The consumer has had all of the current chunk."""
        self.tally.add((0, self.taken, 0) if self.credits is None else self.credits)
        self.passed, self.taken, self.after, self.credits = (
            self.passed + self.taken,
            0,
            chunk.after,
            chunk.items.own_credits,
        )

    def consumed(self, driver: Driver) -> Rows:
        """The rows of what the consumer has received, without this pass's passes."""
        totals = self.tally.totals((0, self.taken, 0) if self.credits is None else self.credits[: self.taken])
        return with_tally(self.start.consumed, totals, driver.names)

    def final_rows(self, driver: Driver) -> Rows:
        """Those that the next epoch starts with."""
        if self.after is None or self.operator is None:
            return in_next_epoch(self.start.consumed)
        # A filter may have dropped all after the last item.
        position = END if self.is_over and self.operator.node.promises.holds(ONCE) else self.after(self.taken)
        return in_next_epoch(
            driver.consumed(replace(self.start, consumed=self.consumed(driver)), self.operator, position)
        )

    def state(self, driver: Driver) -> State:
        """What the consumer has received."""
        if self.after is None or self.operator is None:
            return replace(self.start, complete=driver.completed)
        operator, steps = self.operator, self.passed + self.taken
        even = operator.total is not None and (operator.total >= ENDLESS or operator.total % self.start.layout[0] == 0)
        alike = even or self.start.rank == 0 or steps < (operator.count or 0)
        return replace(
            self.start,
            steps=steps,
            position=steps if operator.countable else END if self.is_over else self.after(self.taken),
            consumed=self.consumed(driver),
            complete=partial(driver.completed, operator=operator),
            countable=operator.countable,
            portable=operator.countable and alike and not self.start.loader_seed,
            countable_parts="" if operator.countable else self.countable_parts,
            notes=[] if operator.countable else [list(note) for note in operator.reader.notes.items()],
        )


class Progress:
    """The mutable side of a pipeline.

    Attributes:
        loaded: Where the next pass starts, if not at the start of its epoch.
        commits: Where each branch on the Hub is held. They outlive a driver, and are shared with DataLoader workers.
    """

    def __init__(
        self, assembly: Assembly, name: str, mailbox: Mailbox | None = None, commits: Commits | None = None
    ) -> None:
        self.assembly, self.name, self.commits = assembly, name, commits or Commits()
        self.mailbox = mailbox or Mailbox(array_size(len(walk(assembly.folded))))
        self.loaded: State | None = None
        self._pid = 0
        self._driver: Driver | None = None
        self._latest: Pass | None = None
        self._before: Pass | None = None  # The last pass that was begun or loaded, for what it has consumed.
        # The running passes that no set_epoch or loaded state has overruled. The state follows the last to deliver.
        self._running: list[Pass] = []
        self._whole_passes = self._worker_passes = 0
        self._loaded_by = 0
        self._compared: set[str] = set()
        self._posted: Any = 0

    @property
    def driver(self) -> Driver:
        """This process's driver. A forked child leaves its parent's alone: those threads are not its own."""
        if self._driver is None or self._pid != os.getpid():
            known = self._driver.runtime.known if self._driver else {}
            _inherited.extend([self._driver] if self._driver else [])
            self._driver = Driver(self.assembly, self.commits)
            self._pid, self._latest, self._posted = os.getpid(), None, 0
            self._driver.runtime.known, self._running, self._before = known, [], None
            weakref.finalize(self, self._driver.runtime.close)
        return self._driver

    def close(self) -> None:
        """End the threads, processes and connections that are kept between passes."""
        if self._driver is not None:
            self._driver.runtime.close()

    def set_epoch(self, epoch: int) -> None:
        """Make `epoch` the next pass's, keeping a loaded position in it."""
        self.mailbox.post_epoch(epoch, explicit=True)
        if self.loaded and self.loaded.epoch != epoch:
            self.loaded = None
        self._running = [other for other in self._running if other.start.epoch == epoch]
        if self._latest and not (self._latest.running and self._latest.start.epoch == epoch):
            self._latest = None

    def load(self, saved: State, strict: bool = True) -> None:
        """Go on from `saved` in the next pass."""
        worker = _worker()
        self.loaded, self._latest = self.driver.adopt(saved, worker or (0, 1), strict), None
        self._before = Pass(self.loaded, self.driver)
        self._loaded_by, self._running = os.getpid(), []
        if worker is None:
            self.mailbox.post_epoch(saved.epoch)
            self.mailbox.workers_ran = False

    def state(self) -> State:
        """What the consumer has received."""
        driver, worker = self.driver, _worker()
        if worker is None and self.mailbox.workers_ran:
            raise StateError(
                "This pipeline is being read by DataLoader workers, so this process cannot know its position. "
                "Use torchdata's StatefulDataLoader and save its state_dict(), or iterate over the pipeline "
                "itself, with .parallel() in place of the workers. Between epochs, saving the epoch is enough."
            )
        return (
            self._latest.state(driver) if self._latest else replace(self.next_start(driver), complete=driver.completed)
        )

    def next_start(self, driver: Driver) -> State:
        """Where the next pass of this process would start."""
        worker = _worker() or (0, 1)
        return driver.adopt(self.loaded, worker) if self.loaded else self._fresh(self.mailbox.epoch, worker)

    def _fresh(self, epoch: int, worker: tuple[int, int], loader_seed: int = 0) -> State:
        """The start of an epoch. A pass that is begun again does not count twice."""
        driver, before = self.driver, self._before
        rows = (
            []
            if before is None
            else before.start.consumed
            if before.start.epoch == epoch
            else before.final_rows(driver)
        )
        return replace(driver.fresh(epoch, worker, loader_seed), consumed=rows)

    def compare_with_other_ranks(self, state: State) -> None:
        """Once for each plan. A DataLoader's worker must not use its parent's connection to the store."""
        name = f"{self.name}/{digest([len(state.stages), len(self.assembly.given), bool(self.driver.runtime.known)])}"
        if name not in self._compared and _worker() is None and distributed() and state.layout[0] > 1:
            compare_plans(name, state, self.assembly.ranks.group)
            self._compared.add(name)

    def iterate(self) -> Iterator[Any]:
        """A new pass. In the training process, nothing happens before the first `next()`."""
        if _worker() is None:
            return self._items(None)
        self.mailbox.workers_ran = True
        self._worker_passes += 1
        try:
            current = self._latest = Pass(self._worker_start(), self.driver)
        except Exception as error:
            return raising(error)
        return self._items(current)

    def _worker_start(self) -> State:
        _, info = self.driver, get_worker_info()  # A forked worker makes a driver of its own.
        name = derive(info.seed - info.id if info else 0, self._worker_passes) >> 12
        epoch, epoch_was_set = self.mailbox.epoch_of_pass(name)
        loaded, self.loaded = self.loaded, None
        if loaded and self._loaded_by != os.getpid():
            if loaded.begun and loaded.epoch == epoch:
                raise StateError(
                    "A state from the middle of an epoch was loaded, but a plain DataLoader's workers cannot go on "
                    "from it. Use torchdata's StatefulDataLoader, or .parallel() in place of the workers."
                )
        elif loaded and not (epoch_was_set and loaded.epoch != epoch):
            return loaded
        return self._fresh(epoch, _worker() or (0, 1), 0 if epoch_was_set else name)

    def _items(self, current: Pass | None) -> Iterator[Any]:
        driver, in_worker = self.driver, current is not None
        if current is None:
            self.mailbox.workers_ran = False
            current = Pass(self.next_start(driver), driver)
        start, runtime, whole, exiting = current.start, driver.runtime, False, sys.is_finalizing
        self._latest = self._before = current
        self._running.append(current)
        try:
            runtime.begin_pass()
            self.compare_with_other_ranks(start)
            # Downloading the next epoch's start is a waste if there is none, so it waits until a second has begun.
            ahead = (self._whole_passes or _shuffles_local_files(runtime)) and not in_worker and not start.history
            operator = current.operator = driver.bind(start, reads_on=bool(ahead))
            current.countable_parts = operator.reader.plan.countable_parts()
            _warn(operator)
            skips = sum(meter.skips for meter in runtime.meters)
            yield from self._deliver(current, operator, None if in_worker else self._last_step(operator))
            if operator.reader.readers == 1 and not start.begun and current.after is None:
                _refuse_if_all_skipped(runtime, skips)
            whole = True
        finally:
            whole = whole or current.passed + current.taken == (current.operator and current.operator.count)
            current.running, self._whole_passes = False, (self._whole_passes + 1) * whole
            self._leave(current)
            if not exiting():  # By then the runtime is closed, and the modules that it uses may be gone.
                runtime.end_pass(start.epoch + 1 if whole else None)
            if in_worker:
                self._post_counts()
        if not in_worker and self._latest is current:
            self._advance(current)
            self._latest = None

    def _leave(self, ended: Pass) -> None:
        """A peek from inside a loop hands the state back to that loop."""
        self._running = [other for other in self._running if other is not ended]
        for other in self._running:
            if self._latest is ended and other.passed + other.taken > ended.passed + ended.taken:
                self._latest = self._before = other

    def _last_step(self, operator: Operator) -> int | None:
        return operator.length if self.assembly.declared is None else self.assembly.declared

    def _deliver(self, current: Pass, operator: Operator, last_step: int | None) -> Iterator[Any]:
        runtime, position = self.driver.runtime, current.start.position
        if operator.countable:
            position = current.passed = min(position or 0, operator.count or 0)
        # Threads do not survive a fork, and sockets and files would be shared with the parent.
        forkable = not operator.reader.plan.workers and not any(isinstance(stage, Files) for stage in runtime.stages)
        stream, getpid = operator.open(position), os.getpid  # At exit, `os` may be gone before the pass is.
        try:
            asked = posted = time.perf_counter()
            while True:
                if not forkable and runtime.pid != getpid():
                    raise UsageError(
                        "This pass began in another process, and its threads and connections were not forked with it. "
                        "Call iter() here. To go on from the same position, first load the parent's state_dict()."
                    )
                left = (last_step or 0) - current.passed - current.taken
                with Busy(runtime.stages[-1]):
                    chunk = stream.pull(left - 1 if left > 1 else left if left == 1 else ENDLESS)
                if not chunk:
                    break
                current.turn_to(chunk)
                values, chunk = as_list(chunk.items.values), None
                if left == 1 and self._latest is current:
                    self._advance(current)
                given = time.perf_counter()
                runtime.waited += (waited := given - asked)
                for current.taken, value in enumerate(values, 1):
                    yield value
                    if self._latest is not current and current in self._running:
                        self._latest = current
                del values, value
                asked = time.perf_counter()
                runtime.consumed += asked - given
                runtime.prefetcher.note_pace(waited, asked - given)
                if asked - posted > _POST_SECONDS:
                    posted = asked
                    self._post_counts()
        finally:
            if forkable or runtime.pid == getpid():
                stream.close()
            else:
                _inherited.append(stream)
        current.is_over = True

    def _advance(self, current: Pass) -> None:
        self.loaded = None
        self.mailbox.post_epoch(current.start.epoch + 1)

    def _post_counts(self) -> None:
        if worker := _worker():
            counts = self.driver.runtime.counts(in_worker=True)
            self.mailbox.post_counts(worker[0], counts - self._posted)
            self._posted = counts

    def counts(self) -> np.ndarray[Any, np.dtype[np.float64]]:
        """The counts of this process and of its DataLoader workers."""
        return self.driver.runtime.counts(_worker() is not None) + self.mailbox.counts()


def _worker() -> tuple[int, int] | None:
    info = get_worker_info()
    return None if info is None else (info.id, info.num_workers)


def raising(error: Exception) -> Iterator[Any]:
    """A pass that fails at its first item. A persistent worker that raises in iter() loses the message."""
    raise error
    yield


def _shuffles_local_files(runtime: Runtime) -> bool:
    return any(isinstance(stage, Shuffle) for stage in runtime.stages) and all(
        (storage := runtime.storage(number)) is None or all(map(storage.is_local, runtime.catalog(number).names[:1]))
        for number in runtime.sources
    )


def _warn(operator: Operator) -> None:
    """Give the plan's warnings, and one if the ranks may take different steps."""
    reader, uneven = operator.reader, operator.node.promises.why_not(EQUAL_STEPS)
    for message in (*reader.plan.warnings, *([] if reader.worker else reader.runtime.cache_warnings)):
        reader.runtime.warn_once(message)
    if (ranks := reader.layout.world_size) == 1 or reader.worker or operator.count == ENDLESS:
        return
    if operator.total is None and uneven:
        reader.runtime.warn_once(
            f"The {ranks} ranks may end this epoch at different steps, which hangs DDP: {uneven} Or add "
            ".end_together(), or fix the steps with .with_epoch(n)."
        )
    elif (operator.total or 0) % ranks:
        remedy = "Batch with drop_last=True or pad=True. With a sample for each rank, any size above 1 will do."
        if any(is_planned(stage) and stage.makes_batches for stage in reader.plan.stages):
            remedy = "The planned batches have too few rows to be cut in two. Allow more, or pass drop_short=True."
        reader.runtime.warn_once(
            f"The epoch's {operator.total} items do not divide among {ranks} ranks, so some take one step more, "
            f"which hangs DDP. {remedy}"
        )


def _refuse_if_all_skipped(runtime: Runtime, skips_before: int) -> None:
    if skips := sum(meter.skips for meter in runtime.meters) - skips_before:
        last = next(meter.last_skip for meter in runtime.meters if meter.skips)
        raise ShardlineError(f"The epoch gave nothing, and {skips} errors were skipped. One of them: {last}")
