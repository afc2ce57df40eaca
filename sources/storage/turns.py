"""Wait for many servers' answers at once, without computing on more cores than were asked for."""

from __future__ import annotations

import heapq
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import TypeVar

from shardline.sources.storage import cancel
from shardline.sources.threads import join, trim_heaps

T = TypeVar("T")
R = TypeVar("R")

IN_FLIGHT = 32
"""So many samples of one task may wait for a server at a time."""

_HEADER_BYTES = 10 << 20  # for each turn: the headers that the calls in flight may hold


def at_once(function: Callable[[T], R], items: Sequence[T], helps: bool = False) -> list[R]:
    """`map` on up to `IN_FLIGHT` threads, of which the caller's is one if it `helps`.

    The first error cancels the other calls, as does the caller's cancelling.
    """
    if len(items) < 2:
        return [function(item) for item in items]
    todo, results, errors = deque(enumerate(items)), dict[int, R](), list[BaseException]()
    cancels = [cancel.Cancel() for _ in range(min(len(items), IN_FLIGHT))]

    def stop() -> None:
        todo.clear()
        for each in cancels:
            each.set()

    def work(own: cancel.Cancel) -> None:
        with own, suppress(IndexError):  # Nothing is left to do.
            while True:
                number, item = todo.popleft()
                try:
                    results[number] = function(item)
                except BaseException as error:
                    errors.append(error)
                    stop()

    threads = [
        threading.Thread(target=work, args=(each,), name="shardline-lazy", daemon=True) for each in cancels[helps:]
    ]
    try:
        with waiting(), cancel.Interruptible(stop):
            for thread in threads:
                thread.start()
            if helps:
                work(cancels[0])
            for thread in threads:
                thread.join()
    except BaseException:
        stop()
        join(threads, 2)
        raise
    if errors:  # Ctrl-C may have come to the caller's own call.
        raise next((error for error in errors if not isinstance(error, Exception)), errors[0])
    return [results[number] for number in range(len(items))]


@dataclass
class _Call:
    turns: Turns
    number: int
    taken: int = 0


class _Current(threading.local):
    call: _Call | None = None  # The call whose turn this thread holds.


_current = _Current()


class Turns:
    """Runs many calls at once, of which only `size` compute. A call gives up its turn while it is `waiting`.

    A free turn goes to the call that has had the fewest, so that requests go out before the long decoding begins.
    """

    def __init__(self, size: int) -> None:
        self._free, self._lock, self._numbers = size, threading.Lock(), itertools.count()
        self._queue: list[tuple[int, int, threading.Lock]] = []
        self._running: set[cancel.Cancel] = set()
        self._closed = False
        self._room, self._held, self._freed = size * _HEADER_BYTES, 0, threading.Condition()
        self._untrimmed = 0

    def each(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """`at_once`, in turns. A call may use it again."""
        if _current.call and len(items) == 1:
            return [function(items[0])]

        def run(pair: tuple[_Call, T]) -> R:
            self._take(pair[0])
            try:
                cancel.check()
                return function(pair[1])
            finally:
                self._give()

        calls = [(_Call(self, next(self._numbers)), item) for item in items]
        with nullcontext() if _current.call else self.closable():
            return at_once(run, calls)

    def close(self) -> None:
        """End every call at its next read, now and from now on."""
        self._closed = True
        for own in self._running.copy():
            own.set()

    @contextmanager
    def closable(self) -> Iterator[None]:
        """Meanwhile, `close` ends this thread's reads too."""
        self._running.add(own := cancel.Cancel())
        try:
            if self._closed:
                raise cancel.Cancelled
            with own:
                yield
        finally:
            self._running.discard(own)

    def _reserve(self, size: int, own: list[int]) -> None:
        with waiting(), self._freed:
            while not own and self._held and self._held + size > self._room:
                self._freed.wait()
            self._held += size
            own.append(size)

    def _release(self, size: int) -> None:
        with self._freed:
            self._held -= size
            self._freed.notify_all()
            self._untrimmed += size
            if is_due := self._untrimmed >= _HEADER_BYTES:
                self._untrimmed = 0
        if is_due and trim_heaps:  # Each of the many threads would keep the memory in which it parsed a header.
            trim_heaps(0)

    def _take(self, call: _Call) -> None:
        gate = threading.Lock()
        with self._lock:
            if self._free:
                self._free -= 1
            else:
                gate.acquire()
                heapq.heappush(self._queue, (call.taken, call.number, gate))
        gate.acquire()
        call.taken += 1
        _current.call = call

    def _give(self) -> None:
        _current.call = None
        with self._lock:
            if self._queue:
                heapq.heappop(self._queue)[2].release()
            else:
                self._free += 1


@contextmanager
def waiting() -> Iterator[None]:
    """Let another call compute meanwhile. Hold no lock here that the others need, or none of them can go on."""
    if (call := _current.call) is None:
        yield
        return
    call.turns._give()
    try:
        yield
    finally:
        call.turns._take(call)
    cancel.check()


@contextmanager
def room_for_header() -> Iterator[Callable[[int], None]]:
    """Gives a function to call before fetching so many bytes of a header, which are held until the block ends.

    It waits while other calls hold too much, so that long files are opened fewer at a time. A call that holds some
    already never waits, and so none can wait for another that waits for it.
    """
    call, own = _current.call, list[int]()

    def reserve(size: int) -> None:
        if call and size > _HEADER_BYTES // IN_FLIGHT:
            call.turns._reserve(size, own)

    try:
        yield reserve
    finally:
        if call and own:
            call.turns._release(sum(own))
