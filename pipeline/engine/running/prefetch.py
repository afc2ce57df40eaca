"""Reads run ahead of the consumer, on a thread for each lane, under one budget.

A thread gains nothing while the consumer does little but wait and the reads are quick, as from the page cache.
It then costs a hand-over and a cold processor cache for every chunk, so the consumer reads for itself.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from typing import NamedTuple

from shardline.engine.running.chunks import Chunk, Chunks
from shardline.engine.running.heaps import Heaps, ReaderThreads

# Samples that are scanned but not yet taken: enough for a shuffle window's next piece. What hides a network's
# latency is the storage's own read-ahead.
_BUDGET = 16 << 20
_LINGER_SECONDS = 0.2
# The consumer reads for itself while it waits this many times as long as it works, over so many seconds.
_WAITING, _MEMORY_SECONDS = 3, 0.25
# It stops for the rest of the pass when its reads have overrun a quick one's time by the slack.
_QUICK_SECONDS, _QUICK_BYTES, _SLACK_SECONDS = 0.005, 4 << 20, 0.03


class ReadAhead:
    """One lane's chunks. Its thread runs while there is room, and ends when it has been idle a while.

    Attributes:
        credit: Items that it may hold beyond the budget, lent by a shuffle window that is emptying.
        finished: Whether everything has been read.
    """

    def __init__(self, prefetcher: Prefetcher, chunks: Chunks, item_bytes: Callable[[], float]) -> None:
        self._prefetcher, self._chunks, self._item_bytes = prefetcher, chunks, item_bytes
        self._queue: deque[Chunk] = deque()
        self._held = self.credit = 0
        self._changed = threading.Condition()
        self._error: BaseException | None = None
        self.finished = self._closed = self._being_read = False
        self.thread: threading.Thread | None = None

    def _has_room(self, fraction: float) -> bool:
        beyond = (self._held - self.credit) * self._item_bytes()
        return not self._queue or beyond < fraction * _BUDGET / max(len(self._prefetcher.open), 1)

    def wake(self) -> None:
        """Read on, if half the room is free: waking the thread for every chunk would cost more."""
        with self._changed:
            if self.finished or self._closed or not self._has_room(0.5):
                return
            if self.thread is None and not self._prefetcher.in_caller:
                self.thread = self._prefetcher.threads.run(self._fill)
            self._changed.notify_all()

    def _read(self) -> None:
        """Queue one more chunk, or note the end or the error."""
        try:
            chunk = next(self._chunks, None)
        except BaseException as error:
            chunk, self._error = None, error
        if chunk is not None:
            self._prefetcher.heaps.note(len(chunk.items), len(chunk.items) * self._item_bytes())
        with self._changed:
            if chunk is None:
                self.finished = True
            elif not self._closed:
                self._queue.append(chunk)
                self._held += len(chunk.items)
            self._changed.notify_all()

    def _fill(self) -> None:
        while not self.finished:
            self._read()
            with self._changed:
                room = self._changed.wait_for(
                    lambda: self.finished or self._closed or self._has_room(1), _LINGER_SECONDS
                )
                if self._closed:
                    break
                if not room or self._prefetcher.in_caller:
                    self.thread = None
                    self._changed.notify_all()
                    return
        self._chunks.close()

    def read_here(self, items: int) -> None:
        """Read on the caller's thread until so many items are held, as long as that is the better way."""
        while True:
            with self._changed:
                if (
                    self._held >= items
                    or self.thread
                    or self.finished
                    or self._closed
                    or not self._prefetcher.in_caller
                ):
                    return
                self._being_read = True
            start, held = time.perf_counter(), self._held
            try:
                self._read()
            finally:
                with self._changed:
                    self._being_read, closed = False, self._closed
                if closed:
                    self._chunks.close()
            self._prefetcher.note_read(time.perf_counter() - start, (self._held - held) * self._item_bytes())
            if self._error is not None and not isinstance(self._error, Exception):
                raise self._error  # Ctrl-C cannot wait for its turn.

    def take(self) -> Chunk | None:
        """The next chunk, or None at the end. An error comes after the chunks that preceded it."""
        while not (self._queue or self.finished or self._closed):
            self.read_here(self._held + 1)
            with self._changed:
                self.wake()
                self._changed.wait_for(lambda: self._queue or self.finished or self._closed or not self.thread)
        with self._changed:
            if not self._queue:
                error, self._error = self._error, None
                if error is not None:
                    raise error
                if self._closed:
                    raise RuntimeError("The pipeline was closed while it was being read.")
                return None
            chunk = self._queue.popleft()
            self._held -= len(chunk.items)
            self.credit = max(self.credit - len(chunk.items), 0)
            self.wake()
            return chunk

    def close(self) -> None:
        """Stop reading. A thread that is in a read finishes by itself."""
        with self._changed:
            self._closed = True
            self._queue.clear()
            self._changed.notify_all()
            thread, idle = self.thread, not (self.thread or self._being_read)
        self._prefetcher.forget(self, thread)
        if idle:
            self._chunks.close()


class _Parked(NamedTuple):
    ahead: ReadAhead
    epoch: int
    lane: int


class Prefetcher:
    """A pipeline's read-aheads, with those that were started early for the next epoch or cycle.

    Attributes:
        in_caller: Whether the consumer now reads for itself.
    """

    def __init__(self) -> None:
        self.open: set[ReadAhead] = set()
        self._parked: dict[Hashable, _Parked] = {}
        self._ending: list[threading.Thread] = []
        self.heaps = Heaps()
        self.threads = ReaderThreads(self.heaps)
        self._waiting, self._slack, self.in_caller = 0.0, _SLACK_SECONDS, True

    def begin_pass(self) -> None:
        """Give reading without a thread a new chance, unless a large window would have to move to another heap."""
        if self.in_caller or not self.heaps.are_large:
            self._slack, self.in_caller = _SLACK_SECONDS, self._waiting >= 0

    def note_read(self, seconds: float, nbytes: float) -> None:
        """Hear how long the consumer took to read a chunk."""
        seconds /= max(nbytes / _QUICK_BYTES, 1)
        # One long pause may be the garbage collector's, so it counts as no more than a slow read.
        self._slack = min(self._slack + max(_QUICK_SECONDS - seconds, -2 * _QUICK_SECONDS), _SLACK_SECONDS)
        self.in_caller = self.in_caller and self._slack > 0

    def note_pace(self, waited: float, worked: float) -> None:
        """Hear how long the consumer waited for some items, and then worked on them."""
        self._waiting = max(min(self._waiting + waited - _WAITING * worked, _MEMORY_SECONDS), -_MEMORY_SECONDS)
        self.in_caller = self._waiting >= 0 and self._slack > 0

    def start(self, chunks: Chunks, item_bytes: Callable[[], float]) -> ReadAhead:
        """Begin to read `chunks`."""
        ahead = ReadAhead(self, chunks, item_bytes)
        self.open.add(ahead)
        ahead.wake()
        return ahead

    def park(self, key: Hashable, epoch: int, lane: int, start: Callable[[], ReadAhead]) -> None:
        """Start to read for a reader that is expected to `claim` it."""
        if key not in self._parked:
            self._parked[key] = _Parked(start(), epoch, lane)

    def claim(self, key: Hashable) -> ReadAhead | None:
        """What was parked under `key`, if anything."""
        parked = self._parked.pop(key, None)
        return parked.ahead if parked else None

    def lend(self, lane: int, items: int) -> None:
        """Let the lane's parked read-aheads hold more items, since as many have left its shuffle window."""
        lanes = [parked.ahead for parked in self._parked.values() if parked.lane == lane]
        for ahead in lanes:
            ahead.credit += -(-items // len(lanes))
            ahead.read_here(ahead.credit)
            ahead.wake()

    def drop_parked(self, unless_epoch: int | None = None) -> bool:
        """Close the parked read-aheads of other epochs, and say whether any is left."""
        for key, parked in list(self._parked.items()):
            if parked.epoch != unless_epoch:
                self._parked.pop(key).ahead.close()
        return bool(self._parked)

    def forget(self, ahead: ReadAhead, thread: threading.Thread | None) -> None:
        """Hear that a read-ahead was closed, perhaps with its thread still running."""
        self.open.discard(ahead)
        self._ending = [ending for ending in {*self._ending, thread} if ending and ending.is_alive()]

    def close(self) -> list[threading.Thread]:
        """Close every read-ahead, and return the threads that have yet to end."""
        self._parked.clear()
        for ahead in list(self.open):
            ahead.close()
        return self._ending + self.threads.dismiss()
