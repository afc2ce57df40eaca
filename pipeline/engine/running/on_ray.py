"""The executor whose workers are actors on a Ray cluster.

One thread keeps the books: a new task and an actor's answer both reach it as jobs. The actors belong to this process,
so Ray ends them when it dies.
"""

from __future__ import annotations

import os
import pickle
import sys
import threading
import time
import warnings
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

from torch.utils.data import get_worker_info

from shardline.engine.planning.plan import Plan
from shardline.engine.running import places
from shardline.engine.running.executors import Remote, Task
from shardline.engine.running.flows import Elsewhere
from shardline.engine.running.program import Fetch, Outcome, Program
from shardline.sources.catalog import Catalog
from shardline.sources.errors import ShardlineWarning, UsageError, WorkerError, cause_of
from shardline.sources.extras import require
from shardline.sources.storage import Storage, lending
from shardline.stages.base.buffers import BufferPool
from shardline.stages.base.items import Items, describe
from shardline.stages.parallel import Parallel
from shardline.workers.actors import Actor, Failure, Message, connect
from shardline.workers.wire import Pickler

_BYTES, _BYTES_A_WORKER = 256 << 20, 64 << 20  # What the tasks under way may hold, with their results.
_DEPTH = 2  # An actor has its next task at hand.
_TRIES = 3
# After so long without any actor, one is started that reserves no CPU. So a full cluster stops no rank.
_CROWDED_SECONDS = 5
# For so long, a rank asks only for its share of the cluster's CPUs, so that the first to come does not take all.
_SHARING_SECONDS = 20
_SHORT_SECONDS = 60


@dataclass(eq=False)
class _Request:
    """A task, and how many actors died with it. `fetches` is set if this process has fetched its samples."""

    task: Task
    program: Program
    items: Items
    losses: int = 0
    fetches: list[Fetch] | None = None


@dataclass(eq=False)
class _Worker:
    """An actor. One that replaces it has the same `number` and another `serial`.

    It has copies of some `catalogs`. It is `blind` to those whose files it cannot read.
    """

    number: int
    serial: int
    handle: Any
    failed_starts: int
    is_placed: bool = False
    is_ready: bool = False
    running: list[_Request] = field(default_factory=list)
    catalogs: set[int] = field(default_factory=set)
    blind: set[int] = field(default_factory=set)


class _LendingPickler(Pickler):
    """Lends a catalog's storage, so that what the workers read is counted here."""

    def reducer_override(self, value: Any) -> Any:
        return (lending.unpack, (lending.pack(value),)) if type(value) is Storage else super().reducer_override(value)


class OnRay(Remote):
    """Runs each task on the actor that has least to do. Those that the cluster has no room for yet join later."""

    def __init__(self, parallel: Parallel, plan: Plan, buffers: BufferPool) -> None:
        super().__init__(1, parallel, plan, "ray")
        self._ray, self._ranks, self._buffers = require("ray", "ray"), plan.layout.world_size, buffers
        self._workers, self._serials, self._hiring = dict[int, _Worker](), count(), threading.Lock()
        self._waiting, self._warnings = deque[_Request](), deque[str]()
        self._catalogs, self._item_bytes = dict[int, tuple[Catalog, Any]](), dict[int, float]()
        self._stamps: dict[tuple[int, str], Any] = {}
        self._began = self._last_placed = 0.0
        self._said: set[str] = set()
        self._has_spare = False

    def start(self) -> None:
        if get_worker_info() is not None:
            raise UsageError('parallel(mode="ray") takes the place of the DataLoader\'s workers. Pass num_workers=0.')
        pieces, self._digest = self._pickled()
        connect()
        self._function = self._ray.put(Message.of(partial(_set_up, b"".join(pieces))))
        self._class = self._ray.remote(Actor)
        self._began = self._last_placed = time.monotonic()
        share = int(self._ray.cluster_resources().get("CPU", 0)) // self._ranks
        self._post(self._hire_up_to, max(share, 1) if self._ranks > 1 else self.size)
        super().start()

    def most_items(self, program: Program) -> float:
        each = self._item_bytes.get(_last_stage(program))
        return 1 if each is None else (_BYTES + _BYTES_A_WORKER * self.size) / each

    def submit(self, program: Program, items: Items) -> Task:
        self._post(self._queue, _Request(task := Task(), program._replace(pass_number=self.pass_number), items))
        return task

    def result(self, task: Task) -> Outcome:
        is_done = False
        while not is_done:
            self._post(self._review)
            with self._changed:
                is_done = bool(self._changed.wait_for(lambda: self.failure or task.outcome, 1))
            while self._warnings:
                warnings.warn(self._warnings.popleft(), ShardlineWarning, stacklevel=2)
        return super().result(task)

    def close(self) -> None:
        self._fail(WorkerError("The pipeline was closed while it was being read."))
        with self._hiring:
            for worker in list(self._workers.values()):
                self._kill(worker)
        super().close()
        self._waiting.clear()
        self._workers.clear()
        self._catalogs.clear()
        self._function = None

    def outdated(self) -> bool:
        return not self._ray.is_initialized() or super().outdated()

    # All that follows runs on the pool's thread.

    def _post(self, function: Callable[..., None], *arguments: Any) -> None:
        def job(_: int) -> None:
            if not self._ray.is_initialized():  # Any call would now start a cluster.
                raise WorkerError("ray.shutdown() was called while parallel() was at work. Close the pipeline first.")
            if not self.failure:
                function(*arguments)
                self._dispatch()

        if not self.failure:
            self._jobs.put(job)

    def _then(self, worker: _Worker, reference: Any, function: Callable[[Any], None]) -> None:
        """Call `function` with an actor's answer, unless the actor is lost first."""

        def heard(future: Future[Any], _: Any) -> None:  # Ray drops an answer that has no reference.
            if self._workers.get(worker.number) is not worker:
                return
            if (error := future.exception()) is not None:
                self._lose(worker, error)
            elif isinstance(answer := future.result(), Failure):
                raise WorkerError(f"Worker {worker.number} of parallel() on Ray {answer.what}") from answer.cause
            else:
                function(answer)

        held = [reference]
        reference.future().add_done_callback(lambda future: self._post(heard, future, held.pop()))

    def _warn_once(self, kind: str, message: str) -> None:
        if kind not in self._said:
            self._said.add(kind)
            self._warnings.append(message)

    def _hire_up_to(self, wanted: int) -> None:
        for number in range(len(self._workers), min(wanted, self.size)):
            self._hire(number)

    def _hire(self, number: int, failed_starts: int = 0) -> None:
        """Start an actor, in place of any that has its number."""
        with self._hiring:
            if self.failure:
                return
            if number in self._workers:
                self._kill(self._workers[number])
            cpus = 0 if self._has_spare and number == 0 else 1
            handle = self._class.options(num_cpus=cpus, scheduling_strategy="SPREAD").remote()
            worker = self._workers[number] = _Worker(number, next(self._serials), handle, failed_starts)
        self._then(worker, handle.enter.remote(os.getcwd(), sys.path), partial(self._placed, worker))

    def _placed(self, worker: _Worker, _: None) -> None:
        worker.is_placed = True
        started = worker.handle.set_up.remote(worker.number, self._function)
        self._then(worker, started, lambda _: setattr(worker, "is_ready", True))

    def _kill(self, worker: _Worker) -> None:
        if self._ray.is_initialized():  # If not, the call would start a cluster.
            with suppress(Exception):  # The cluster may be gone.
                self._ray.kill(worker.handle)

    def _review(self) -> None:
        """Ask for the actors that are due, and tell of those that do not come."""
        now, placed = time.monotonic(), sum(worker.is_placed for worker in self._workers.values())
        if placed:
            self._last_placed = now
        elif now - self._last_placed > _CROWDED_SECONDS and not self._has_spare:
            self._last_placed = now
            if self._ray.available_resources().get("CPU", 0) < 1:
                self._has_spare = True
                self._hire(0)
        if now - self._began > _SHARING_SECONDS:
            self._hire_up_to(self.size)
        if now - self._began > _SHORT_SECONDS and placed < self.size:
            self._warn_once(
                "short",
                f'parallel({self.size}, mode="ray") has only {placed} of its workers, each of which needs a free CPU. '
                "The others join when there is room. Add nodes, or ask for fewer workers.",
            )

    def _lose(self, worker: _Worker, error: BaseException) -> None:
        """Replace an actor, and run its tasks again."""
        cause = " ".join(str(error).split())
        failed_starts = 0 if worker.is_ready else worker.failed_starts + 1
        if failed_starts >= _TRIES:
            raise WorkerError(
                f"Worker {worker.number} of parallel() died {_TRIES} times as it started on Ray. Every node needs the "
                f"trainer's versions of Python, shardline and torch. Ray says: {cause}"
            )
        for request in reversed(worker.running):
            request.losses += 1
            if request.losses >= _TRIES:
                raise WorkerError(
                    f"A task of parallel() lost its worker on Ray {_TRIES} times, so one of its samples may crash the "
                    f"process or use up its memory: {_named(request.items)}. Leave that sample out, or to find the "
                    f"cause, run without parallel(). Ray says: {cause}"
                )
            self._waiting.appendleft(request)
        self._warn_once("lost", f"A worker of parallel() on Ray was lost, and its tasks are run again: {cause}")
        self._hire(worker.number, failed_starts)

    def _queue(self, request: _Request) -> None:
        if request.program.origins is None:
            self._waiting.append(request)
        else:  # The rest of a task is wanted next.
            self._waiting.appendleft(request)

    def _dispatch(self) -> None:
        while self._waiting and (worker := self._choose(self._waiting[0])):
            self._send(worker, self._waiting.popleft())

    def _choose(self, request: _Request) -> _Worker | None:
        """The actor for a task, if one has room. A task that has lost one runs alone, so that no other is blamed."""
        ready = [worker for worker in self._workers.values() if worker.is_ready]
        if isinstance(flow := request.program.flow, Elsewhere):
            if not (own := [worker for worker in ready if worker.serial == flow.worker]):
                # The generator is run again. On another machine, its process's id may be some other's.
                request.program = request.program._replace(flow=flow._replace(process=-1))
            ready = own or ready
        free = [worker for worker in ready if not any(each.losses for each in worker.running)]
        best = min(free, key=lambda worker: len(worker.running), default=None)
        return best if best and len(best.running) < (1 if request.losses else _DEPTH) else None

    def _send(self, worker: _Worker, request: _Request) -> None:
        addresses = places.addresses_in(request.items)
        parts = {(at.origin.catalog_id, at.part): at.catalog for at in addresses if at.catalog}
        new = {name: catalog for (name, _), catalog in parts.items() if name not in worker.catalogs}
        try:
            references = {name: self._stored(catalog) for name, catalog in new.items() if name not in worker.blind}
        except (pickle.PicklingError, TypeError, UsageError) as error:
            references = {}
            self._give_up_places(worker, set(new), cause_of(error))
        worker.catalogs.update(references)
        if any(name in worker.blind for name, _ in parts):
            self._fetch_here(request)
            parts = {}
        stamps = {catalog.urls[part]: self._stamp(catalog.urls[part]) for (_, part), catalog in parts.items()}
        try:
            message = Message.of((request.program, request.items, stamps))
        except Exception as error:
            raise UsageError(f"An item cannot be sent to a worker on Ray: {cause_of(error)}.") from error
        worker.running.append(request)
        self._then(worker, worker.handle.answer.remote(message, references), partial(self._answered, worker, [request]))

    def _stored(self, catalog: Catalog) -> Any:
        """The catalog's reference in the object store. The catalog is kept too, so that no other gets its id."""
        if id(catalog) not in self._catalogs:
            self._catalogs[id(catalog)] = catalog, self._ray.put(Message.of(catalog, _LendingPickler))
        return self._catalogs[id(catalog)][1]

    def _stamp(self, url: str) -> Any:
        if (key := (self.pass_number, url)) not in self._stamps:
            if self._stamps and next(iter(self._stamps))[0] != self.pass_number:
                self._stamps.clear()
            self._stamps[key] = places.stamp(url)
        return self._stamps[key]

    def _fetch_here(self, request: _Request) -> None:
        request.items, request.fetches = places.fetched(request.items, lambda address: address.catalog)

    def _answered(self, worker: _Worker, held: list[_Request], message: Message) -> None:
        worker.running.remove(request := held.pop())
        answer = message.opened(lambda size: self._buffers.take((size,)))
        if isinstance(answer, str):
            self._refused(worker, request, answer)
            return
        if size := len(request.items):
            stage, each = _last_stage(request.program), (request.items.nbytes + message.nbytes) / size
            self._item_bytes[stage] = max(each, self._item_bytes.get(stage, 0) * 0.9)
        answer.fetches += request.fetches or []
        self._deliver(request.task, self._received(answer, worker.serial))

    def _refused(self, worker: _Worker, request: _Request, complaint: str) -> None:
        """A worker could not fetch some samples. Only this process can tell whether they are bad, or out of reach."""
        names = {address.origin.catalog_id for address in places.addresses_in(request.items)}
        self._fetch_here(request)
        if not any(fetch.errors for fetch in request.fetches or ()):
            self._give_up_places(worker, names, complaint)
        self._waiting.appendleft(request)

    def _give_up_places(self, worker: _Worker, catalogs: set[int], cause: str) -> None:
        worker.blind |= catalogs
        self._warn_once(
            "blind",
            f"A worker on Ray cannot read what the trainer can ({cause.rstrip('.')}), so the trainer reads its samples "
            "and sends their bytes. To spare it that, put the data where every node can read it.",
        )


def _last_stage(program: Program) -> int:
    return (program.calls or program.member_calls)[-1].number


def _named(items: Items) -> str:
    """Every sample among the items, in words."""
    keys, others = defaultdict[str, list[Any]](list), []
    for label in (places.label_of(*member) for member in places.members(items)):
        if isinstance(label, tuple) and type(label[1]) is str:
            keys[label[0]].append(label[1])
        else:
            others.append(describe(label))
    return "; ".join([*(f"keys {', '.join(map(repr, own))} of {name}" for name, own in keys.items()), *others])


def _set_up(pickled: bytes, number: int, notify: object) -> Callable[..., Outcome | str]:
    """In an actor: gives the function that runs its tasks. That returns a complaint if it cannot fetch the samples."""
    run, catalogs = pickle.loads(pickled)(number, notify), dict[int, Any]()

    def catalog_of(address: places.Address) -> Any:
        if not isinstance(catalogs[name := address.origin.catalog_id], Catalog):
            catalogs[name] = require("ray", "ray").get(catalogs[name]).opened()
        return catalogs[name]

    def answer(request: tuple[Program, Items, dict[str, Any]], new: dict[int, Any]) -> Outcome | str:
        program, items, stamps = request
        catalogs.update(new)
        run.begin(program)
        if any(places.stamp(url) != stamp for url, stamp in stamps.items()):
            return "on its node, a file is missing or is not the same"
        try:
            items, fetches = places.fetched(items, catalog_of)
        except Exception as error:
            return cause_of(error)
        if errors := [error for fetch in fetches for _, error in fetch.errors]:
            return cause_of(errors[0])
        outcome: Outcome = run((program, items))
        outcome.fetches = fetches
        return outcome

    return answer
