"""Reads run ahead of the consumer, on a thread for each lane, under one budget."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from typing import NamedTuple

from shardline.stages.core.flow import Chunk, Chunks

# Samples that are scanned but not yet taken. Small enough to stay in the processor's cache; what hides
# a network's latency is the storage's own read-ahead.
_BUDGET = 8 << 20
_LINGER_SECONDS = 0.2


class Feed:
    """One lane's chunks. Its thread runs while there is room, and ends when it has been idle a while.

    Attributes:
        credit: Items that it may hold beyond the budget, lent by a shuffle window that is emptying.
        finished: Whether everything has been read.
    """

    def __init__(self, feeds: Feeds, chunks: Chunks, item_bytes: Callable[[], float]) -> None:
        self._feeds, self._chunks, self._item_bytes = feeds, chunks, item_bytes
        self._queue: deque[Chunk] = deque()
        self._held = self.credit = 0
        self._changed = threading.Condition()
        self._error: BaseException | None = None
        self.finished = self._closed = False
        self.thread: threading.Thread | None = None

    def _has_room(self, fraction: float) -> bool:
        beyond = (self._held - self.credit) * self._item_bytes()
        return not self._queue or beyond < fraction * _BUDGET / max(len(self._feeds.open), 1)

    def wake(self) -> None:
        """Read on, if half the room is free: waking the thread for every chunk would cost more."""
        with self._changed:
            if self.finished or self._closed or not self._has_room(0.5):
                return
            if self.thread is None:
                self.thread = threading.Thread(target=self._fill, name="shardline-read", daemon=True)
                self.thread.start()
            self._changed.notify_all()

    def _fill(self) -> None:
        try:
            for chunk in self._chunks:
                with self._changed:
                    self._queue.append(chunk)
                    self._held += len(chunk.items)
                    del chunk
                    self._changed.notify_all()
                    if not self._changed.wait_for(lambda: self._closed or self._has_room(1), _LINGER_SECONDS):
                        self.thread = None
                        return
                    if self._closed:
                        break
            self._chunks.close()
        except BaseException as error:
            self._error = error
        with self._changed:
            self.finished = True
            self._changed.notify_all()

    def take(self) -> Chunk | None:
        """The next chunk, or None at the end. An error comes after the chunks that preceded it."""
        with self._changed:
            if not self._queue:
                self.wake()
                self._changed.wait_for(lambda: self._queue or self.finished or self._closed)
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
            thread = self.thread
        self._feeds.forget(self, thread)
        if thread is None:
            self._chunks.close()


class _Parked(NamedTuple):
    feed: Feed
    epoch: int
    lane: int


class Feeds:
    """A pipeline's feeds, with those that were started early for the next epoch or cycle."""

    def __init__(self) -> None:
        self.open: set[Feed] = set()
        self._parked: dict[Hashable, _Parked] = {}
        self._ending: list[threading.Thread] = []

    def start(self, chunks: Chunks, item_bytes: Callable[[], float]) -> Feed:
        """Begin to read `chunks`."""
        feed = Feed(self, chunks, item_bytes)
        self.open.add(feed)
        feed.wake()
        return feed

    def park(self, key: Hashable, epoch: int, lane: int, start: Callable[[], Feed]) -> None:
        """Start a feed for a reader that is expected to `claim` it."""
        if key not in self._parked:
            self._parked[key] = _Parked(start(), epoch, lane)

    def claim(self, key: Hashable) -> Feed | None:
        """The feed that was parked under `key`, if any."""
        parked = self._parked.pop(key, None)
        return parked.feed if parked else None

    def lend(self, lane: int, items: int) -> None:
        """Let the lane's parked feeds hold more items, since as many have left its shuffle window."""
        feeds = [parked.feed for parked in self._parked.values() if parked.lane == lane]
        for feed in feeds:
            feed.credit += -(-items // len(feeds))
            feed.wake()

    def drop_parked(self, unless_epoch: int | None = None) -> bool:
        """Close the parked feeds of other epochs, and say whether any is left."""
        for key, parked in list(self._parked.items()):
            if parked.epoch != unless_epoch:
                self._parked.pop(key).feed.close()
        return bool(self._parked)

    def forget(self, feed: Feed, thread: threading.Thread | None) -> None:
        """Hear that a feed was closed, perhaps with its thread still running."""
        self.open.discard(feed)
        self._ending = [ending for ending in (*self._ending, thread) if ending and ending.is_alive()]

    def close(self) -> list[threading.Thread]:
        """Close every feed, and return the threads that have yet to end."""
        self._parked.clear()
        for feed in list(self.open):
            feed.close()
        return self._ending

    @staticmethod
    def join(threads: list[threading.Thread]) -> bool:
        """Wait a little for threads, and say if there were any. A read of stdin may never return."""
        deadline = time.monotonic() + 2
        for thread in threads:
            if thread is not threading.current_thread():
                thread.join(max(deadline - time.monotonic(), 0))
        return bool(threads)
