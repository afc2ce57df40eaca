"""Passes over the data, and the rules by which the epoch and the position move."""

from __future__ import annotations

import os
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from torch.utils.data import get_worker_info

from shardline.engine import tally
from shardline.engine.assembly import Assembly
from shardline.engine.consensus import compare_plans
from shardline.engine.driver import Driver
from shardline.engine.mailbox import Mailbox
from shardline.engine.state import State, reads
from shardline.sources.errors import ShardlineError, StateError
from shardline.sources.hashing import derive, digest
from shardline.stages.core.context import Context
from shardline.stages.core.flow import END, Flow, Position
from shardline.stages.core.items import as_list
from shardline.stages.core.past import Past
from shardline.stages.core.runtime import Runtime
from shardline.stages.core.watchdog import Busy
from shardline.stages.planning.dealing import ENDLESS
from shardline.stages.reading.ranks import distributed
from shardline.stages.shuffle import Shuffle

_POST_SECONDS = 0.5


class Pass:
    """One pass from `start`, and how far the consumer has got: `taken` items into the current chunk."""

    def __init__(self, start: State) -> None:
        self.start, self.passed, self.taken, self.running = start, start.steps, 0, True
        self.after: Callable[[int], Position] | None = None
        self.bound: tuple[Flow, Context] | None = None

    def state(self) -> State:
        """What the consumer has received."""
        if self.after is None or self.bound is None:
            return self.start
        (flow, context), steps = self.bound, self.passed + self.taken
        even = flow.total is not None and (flow.total >= ENDLESS or flow.total % context.lanes == 0)
        alike = even or context.lane == 0 or steps < (flow.count or 0)
        return replace(
            self.start,
            steps=steps,
            position=steps if flow.countable else self.after(self.taken),
            countable=flow.countable,
            portable=flow.countable and alike and not self.start.salt,
            notes=[] if flow.countable else [list(note) for note in context.notes.items()],
        )


class Progress:
    """The mutable side of a pipeline.

    Attributes:
        loaded: Where the next pass starts, if not at the start of its epoch.
    """

    def __init__(self, assembly: Assembly, name: str, mailbox: Mailbox | None = None) -> None:
        self.assembly, self.name = assembly, name
        self.mailbox = mailbox or Mailbox(tally.size(assembly))
        self.loaded: State | None = None
        self._pid = 0
        self._driver: Driver | None = None
        self._latest: Pass | None = None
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
            self._inherited = self._driver
            self._driver, self._pid, self._latest, self._posted = Driver(self.assembly), os.getpid(), None, 0
            self._driver.runtime.known, self._running = known, []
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

    def load(self, saved: State) -> None:
        """Go on from `saved` in the next pass."""
        worker = _worker()
        self.loaded, self._latest = self.driver.adopt(saved, worker or (0, 1)), None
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
        return self._latest.state() if self._latest else self.next_start(driver)

    def next_start(self, driver: Driver) -> State:
        """Where the next pass of this process would start."""
        worker = _worker() or (0, 1)
        return driver.adopt(self.loaded, worker) if self.loaded else driver.fresh(self.mailbox.epoch, worker)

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
            current = self._latest = Pass(self._worker_start())
        except Exception as error:
            # A persistent worker that raises in iter() takes the loader down without the message.
            return _raising(error)
        return self._items(current)

    def _worker_start(self) -> State:
        driver, info = self.driver, get_worker_info()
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
        return driver.fresh(epoch, _worker() or (0, 1), 0 if epoch_was_set else name)

    def _items(self, current: Pass | None) -> Iterator[Any]:
        driver, in_worker = self.driver, current is not None
        if current is None:
            self.mailbox.workers_ran = False
            current = Pass(self.next_start(driver))
        start, runtime, whole = current.start, driver.runtime, False
        self._latest = current
        self._running.append(current)
        runtime.begin_pass()
        try:
            self.compare_with_other_ranks(start)
            # Downloading the next epoch's start is a waste if there is none, so it waits until a second has begun.
            ahead = (self._whole_passes or _shuffles_local_files(runtime)) and not in_worker and not start.history
            flow, context = current.bound = driver.bind(start, following=_next_epoch if ahead else None)
            _warn_if_uneven(flow, context)
            skips = sum(meter.skips for meter in runtime.meters)
            yield from self._deliver(current, flow, None if in_worker else self._last_step(flow))
            if context.readers == 1 and not start.begun and current.after is None:
                _refuse_if_all_skipped(context, skips)
            whole = True
        finally:
            whole = whole or current.passed + current.taken == (current.bound and current.bound[0].count)
            current.running, self._whole_passes = False, (self._whole_passes + 1) * whole
            self._leave(current)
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
                self._latest = other

    def _last_step(self, flow: Flow) -> int | None:
        return flow.length if self.assembly.declared is None else self.assembly.declared

    def _deliver(self, current: Pass, flow: Flow, last_step: int | None) -> Iterator[Any]:
        runtime, position = self.driver.runtime, current.start.position
        if flow.countable:
            position = current.passed = min(position or 0, flow.count or 0)
        with flow.open(position) as stream:
            asked = posted = time.perf_counter()
            while True:
                left = (last_step or 0) - current.passed - current.taken
                with Busy(runtime.stages[-1]):
                    chunk = stream.pull(left - 1 if left > 1 else left if left == 1 else ENDLESS)
                if not chunk:
                    break
                current.passed, current.taken, current.after = current.passed + current.taken, 0, chunk.after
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
                runtime.feeds.note_pace(waited, asked - given)
                if asked - posted > _POST_SECONDS:
                    posted = asked
                    self._post_counts()
        if current.after is not None and not flow.countable:
            current.after = lambda _: END

    def _advance(self, current: Pass) -> None:
        self.loaded = None
        self.mailbox.post_epoch(current.start.epoch + 1)

    def _post_counts(self) -> None:
        if worker := _worker():
            counts = tally.read(self.driver.runtime)
            self.mailbox.post_counts(worker[0], counts - self._posted)
            self._posted = counts

    def counts(self) -> np.ndarray[Any, np.dtype[np.float64]]:
        """The counts of this process and of its DataLoader workers."""
        return tally.read(self.driver.runtime) + self.mailbox.counts()


def _worker() -> tuple[int, int] | None:
    info = get_worker_info()
    return None if info is None else (info.id, info.num_workers)


def _raising(error: Exception) -> Iterator[Any]:
    raise error
    yield


def _shuffles_local_files(runtime: Runtime) -> bool:
    return any(isinstance(stage, Shuffle) for stage in runtime.stages) and all(
        (storage := read.storage(runtime)) is None or all(map(storage.is_local, runtime.catalog(read).names[:1]))
        for read in reads(runtime)
    )


def _next_epoch(context: Context) -> Context:
    return context.but(epoch=context.epoch + 1, past=Past())


def _warn_if_uneven(flow: Flow, context: Context) -> None:
    if context.lanes == 1 or flow.even or context.worker or flow.count == ENDLESS:
        return
    if flow.total is None:
        context.runtime.say_once(
            f"The {context.lanes} ranks may end this epoch at different steps, which hangs DDP, because the pipeline "
            "is not countable. Index the shards (shardline index URLS) and avoid filters and skipping, or add "
            ".end_together(), or fix the steps with .with_epoch(n)."
        )
    elif flow.total % context.lanes:
        context.runtime.say_once(
            f"The epoch's {flow.total} items do not divide among {context.lanes} ranks, so some take one step more, "
            "which hangs DDP. Use .batched(n) with n above 1, or with drop_last=True or pad=True."
        )


def _refuse_if_all_skipped(context: Context, skips_before: int) -> None:
    meters = context.runtime.meters
    if skips := sum(meter.skips for meter in meters) - skips_before:
        last = next(meter.last_skip for meter in meters if meter.skips)
        raise ShardlineError(f"The epoch gave nothing, and {skips} errors were skipped. One of them: {last}")
