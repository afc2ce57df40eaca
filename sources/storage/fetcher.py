"""Fetch ahead for many streams at once, on one set of threads and within one budget.

A stream's bytes are fetched by jobs, each one request, into pages that are reused. A job starts only
when its pages are reserved and a thread is free, so no thread ever waits for memory. A stream that has
run dry gets one job even when neither is to be had, so no order of consumption can deadlock.
"""

from __future__ import annotations

import mmap
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable

from shardline.sources.storage.cancel import Cancel, Cancelled
from shardline.sources.storage.reader import Reading

_PAGE = 2 << 20  # At most. Each page costs a hand-over between threads.
_LONGEST_REQUEST = 8 << 20
_FIRST_READ = 32 << 10
_IDLE_SECONDS = 5.0  # after which a thread ends, so that a storage that is just dropped leaves none
_JOIN_SECONDS = 2.0  # a name lookup or a blocking filesystem cannot be interrupted
_END = memoryview(b"")


class Job:
    """One request. Its thread appends pages and raises `filled`; the consumer takes them from the left."""

    def __init__(self, feed: Feed, start: int, stop: int) -> None:
        self.feed, self.start, self.stop = feed, start, stop
        self.filled = self.front = start  # `front` is the offset of pages[0]
        self.pages: deque[memoryview] = deque()
        self.reserved = 0
        self.done = False
        self.error: BaseException | None = None
        self.cancel = Cancel()


class Feed:
    """The fetcher's side of one stream."""

    def __init__(
        self, reader: Callable[[int, int], Reading], start: int, stop: int | None, lock: threading.Lock
    ) -> None:
        self.new_reader, self.start, self.stop = reader, start, stop
        self.position = self.next = start  # consumed up to, and asked for up to
        self.size: int | None = None
        self.parallel = False  # until an answer shows that ranges work, one job runs at a time
        self.reader: Reading | None = None  # without ranges, handed on from job to job
        self.jobs: deque[Job] = deque()
        self.running = self.reserved = 0
        self.started = self.waiting = self.closed = self.failed = False
        self.arrived = threading.Condition(lock)

    def wants(self) -> bool:
        return not self.failed and (self.stop is None or self.next < self.stop)

    def ready(self) -> bool:
        return self.parallel or not self.running


class Fetcher:
    def __init__(self, read_ahead: int, connections: int) -> None:
        self._page = min(_PAGE, max(4096, read_ahead // max(16, 2 * connections) // 4096 * 4096))
        self._budget = max(1, read_ahead // self._page)  # this and all reservations count pages
        self._request = max(1, min(self._budget // connections, _LONGEST_REQUEST // self._page))
        self._connections = connections
        self._lock = threading.Lock()
        self._work = threading.Condition(self._lock)
        self._wanting: dict[Feed, None] = {}  # in the order of opening
        self._abandoned: deque[Feed] = deque()
        self._queue: deque[Job] = deque()
        self._spare: list[memoryview] = []
        self._threads: set[threading.Thread] = set()
        self._reserved = self._running = 0
        self._typical = self._budget // 2  # what a stream is taken to want until its size is known
        self._consumed = self._stopping = False

    def open(self, reader: Callable[[int, int], Reading], start: int, stop: int | None, eager: bool) -> Feed:
        feed = Feed(reader, start, stop, self._lock)
        with self._lock:
            self._stopping = False
            if eager and feed.wants():
                self._wanting[feed] = None
                self._dispatch()
        return feed

    def has_room(self) -> bool:
        """Whether the budget holds all that the open streams still want, and one more request."""
        with self._lock:
            self._dispatch()
            return self._reserved + sum(map(self._wanted, self._wanting)) + self._request <= self._budget

    def take(self, feed: Feed, limit: int) -> memoryview:
        """Up to `limit` of the next bytes, valid until the next call."""
        with self._lock:
            feed.started = self._consumed = feed.waiting = True
            try:
                while (piece := self._next_piece(feed, limit)) is None:
                    feed.arrived.wait()
                return piece
            finally:
                feed.waiting = False

    def jump(self, feed: Feed, target: int) -> bool:
        """Move to `target` without fetching what lies between, if that saves anything."""
        with self._lock:
            if not feed.parallel or feed.failed or target < feed.next + self._page:
                return False
            self._drop_jobs(feed)
            feed.position = feed.next = target
            return True

    def close(self, feeds: Iterable[Feed]) -> None:
        with self._lock:
            self._abandoned.extend(feeds)
            self._dispatch()

    def abandon(self, feed: Feed) -> None:
        """`close` for the garbage collector, which may run on a thread that holds the lock."""
        self._abandoned.append(feed)
        if self._lock.acquire(blocking=False):
            try:
                self._reap()
            finally:
                self._lock.release()

    def stop(self) -> None:
        """End the threads and free the pages. The next stream starts them again."""
        with self._lock:
            self._stopping, self._consumed = True, False
            self._spare.clear()
            self._work.notify_all()
            threads = self._threads - {threading.current_thread()}
        deadline = time.monotonic() + _JOIN_SECONDS
        for thread in threads:
            thread.join(max(0.0, deadline - time.monotonic()))

    # The consumer's side. All of it runs under the lock.

    def _next_piece(self, feed: Feed, limit: int) -> memoryview | None:
        if feed.closed:
            raise Cancelled
        if self._release_consumed(feed):
            self._dispatch()
        if feed.wants() and feed.ready() and feed.reserved <= 1:
            self._wanting[feed] = None
            if not feed.jobs or self._running < self._connections:
                self._start(feed, self._pages_for(feed, self._share()))
        if not feed.jobs:
            return None if feed.wants() else _END
        job = feed.jobs[0]
        if feed.position < job.filled:
            offset = feed.position - job.front
            piece = job.pages[0][offset : offset + min(limit, job.filled - feed.position)]
            feed.position += len(piece)
            return piece
        if job.error is not None:
            raise job.error
        return None

    def _release_consumed(self, feed: Feed) -> bool:
        before = feed.reserved
        while feed.jobs:
            job = feed.jobs[0]
            finished = job.done and job.error is None and feed.position >= job.filled
            while job.pages and (finished or feed.position >= job.front + self._page):
                page = job.pages.popleft()
                if len(self._spare) + self._reserved <= self._budget:
                    self._spare.append(page)
                job.front += self._page
                self._reserve(job, -1)
            if not finished:
                break
            feed.jobs.popleft()
        return feed.reserved < before

    def _reserve(self, job: Job, pages: int) -> None:
        job.reserved += pages
        job.feed.reserved += pages
        self._reserved += pages

    def _drop_jobs(self, feed: Feed) -> None:
        # Their pages are not reused: a thread may still write to one, and the consumer may hold one.
        while feed.jobs:
            job = feed.jobs.pop()
            job.cancel.set()
            self._reserve(job, -job.reserved)
            job.pages.clear()

    def _reap(self) -> None:
        while self._abandoned:
            feed = self._abandoned.popleft()
            feed.closed = True
            self._wanting.pop(feed, None)
            self._drop_jobs(feed)
            if feed.reader is not None:
                feed.reader.close()
                feed.reader = None
            feed.arrived.notify_all()

    # Who is served next. All of it runs under the lock.

    def _left(self, feed: Feed) -> int:
        return self._budget if feed.stop is None else -((feed.next - feed.stop) // self._page)

    def _wanted(self, feed: Feed) -> int:
        if feed.stop is not None:
            return self._left(feed)
        return 0 if feed.started else max(self._typical - feed.reserved, 0)

    def _share(self) -> int:
        """Pages per request, such that each stream in use can have two."""
        started = sum(feed.started for feed in self._wanting)
        return max(1, min(self._request, self._budget // (2 * started or 1)))

    def _pages_for(self, feed: Feed, share: int) -> int:
        left = self._left(feed)
        return left if feed.stop is not None and left <= share + share // 2 else share

    def _dispatch(self) -> None:
        self._reap()
        while self._running < self._connections and self._reserved < self._budget:
            feed = self._neediest()
            if feed is None:
                return
            pages = self._pages_for(feed, self._share())
            if self._reserved + pages > self._budget:
                return
            self._start(feed, pages)

    def _neediest(self) -> Feed | None:
        started = [feed for feed in self._wanting if feed.started]
        later = [feed for feed in self._wanting if not feed.started]
        untouched = next((feed for feed in later if not feed.jobs), None)
        # The next streams learn their sizes early, so that they can take over at full width.
        if untouched and sum(feed.reserved for feed in later) < self._budget // 8:
            return untouched
        if feed := min(filter(Feed.ready, started), key=lambda feed: feed.reserved, default=None):
            # A stream that has only just begun may be the first of several that are read in turn.
            young = feed.position - feed.start < self._request * self._page
            if feed.reserved < self._budget // len(self._wanting if young else started):
                return feed
        if any(feed.parallel for feed in started):
            return None
        if self._consumed and not started:
            fair = self._budget // 2
            return next((feed for feed in later if feed.ready() and feed.reserved < fair), None)
        return untouched

    def _start(self, feed: Feed, pages: int) -> None:
        stop = feed.next + pages * self._page
        job = Job(feed, feed.next, stop if feed.stop is None else min(stop, feed.stop))
        if self._running >= len(self._threads):
            thread = threading.Thread(target=self._serve, name="shardline-fetch", daemon=True)
            thread.start()
            self._threads.add(thread)
        self._reserve(job, pages)
        feed.jobs.append(job)
        feed.next = job.stop
        feed.running += 1
        self._running += 1
        if not feed.wants():
            self._wanting.pop(feed, None)
        self._queue.append(job)
        self._work.notify()

    # The threads' side.

    def _serve(self) -> None:
        while job := self._next_job():
            self._run(job)
            del job

    def _next_job(self) -> Job | None:
        with self._lock:
            while not self._queue:
                surplus = self._stopping or len(self._threads) > self._connections + 1
                if surplus or not (self._work.wait(_IDLE_SECONDS) or self._queue):
                    self._reap()
                    self._threads.discard(threading.current_thread())
                    return None
            return self._queue.popleft()

    def _run(self, job: Job) -> None:
        feed, error = job.feed, None
        with self._lock:
            reader, feed.reader = feed.reader, None
        try:
            with job.cancel:
                reader = reader or feed.new_reader(job.start, job.stop)
                reader.position, reader.stop = job.start, job.stop
                self._fill(job, reader)
        except BaseException as caught:
            error = caught
        with self._lock:
            if reader and not (error or reader.ranged or job.cancel.is_set) and job.stop == feed.next:
                feed.reader, reader = reader, None
        try:
            if reader is not None:
                reader.close()
        finally:
            self._finish(job, error)

    def _fill(self, job: Job, reader: Reading) -> None:
        feed, room = job.feed, _END
        while job.filled < job.stop:
            if not room:
                room = self._new_page(job)[: job.stop - job.filled]
            count = reader.readinto(room[:_FIRST_READ] if job.filled == feed.start else room)
            if job.filled == job.start or not count:
                self._learn(job, reader, ended=not count)
            if not count:
                return
            room = room[count:]
            job.filled += count
            if feed.waiting:  # set before the consumer looks at `filled`, so no wake-up is missed
                with self._lock:
                    if feed.jobs and feed.jobs[0] is job:
                        feed.arrived.notify()

    def _new_page(self, job: Job) -> memoryview:
        with self._lock:
            if job.cancel.is_set:
                raise Cancelled
            # Unlike a bytearray, a map costs nothing until written, and goes back to the system when freed.
            page = self._spare.pop() if self._spare else memoryview(mmap.mmap(-1, self._page, mmap.MAP_PRIVATE))
            job.pages.append(page)
            return page

    def _learn(self, job: Job, reader: Reading, ended: bool) -> None:
        feed = job.feed
        with self._lock:
            feed.size = reader.size
            feed.parallel = reader.ranged and reader.size is not None
            end = job.filled if ended else reader.size
            if end is not None:
                if feed.stop is None:
                    self._typical = -((feed.start - end) // self._page)
                feed.stop = end if feed.stop is None else min(feed.stop, end)
            if not feed.wants():
                self._wanting.pop(feed, None)
            self._dispatch()

    def _finish(self, job: Job, error: BaseException | None) -> None:
        feed = job.feed
        with self._lock:
            job.done = True
            feed.running -= 1
            self._running -= 1
            if not job.cancel.is_set:
                self._reserve(job, len(job.pages) - job.reserved)
                if error is not None:
                    job.error, feed.failed = error, True
                    self._wanting.pop(feed, None)
            feed.arrived.notify()
            self._dispatch()
