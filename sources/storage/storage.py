"""The one door to bytes by URL."""

from __future__ import annotations

import os
import tempfile
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import islice
from typing import Any, BinaryIO, cast

from shardline.sources.errors import NotFoundError, UsageError
from shardline.sources.limits import Limits
from shardline.sources.storage import patterns
from shardline.sources.storage.backends.base import Entry, Stat, read_only, replaced
from shardline.sources.storage.backends.clients import Clients
from shardline.sources.storage.cache.folder import CacheFolder
from shardline.sources.storage.cache.reader import cached_reader
from shardline.sources.storage.cancel import Cancel, Interruptible
from shardline.sources.storage.commits import Commits
from shardline.sources.storage.fetcher import Fetcher
from shardline.sources.storage.pending import PendingFile, exists_error
from shardline.sources.storage.reader import Reader, Reading
from shardline.sources.storage.session import Session
from shardline.sources.storage.settings import Cache, Transport
from shardline.sources.storage.streams import ByteStream, FetchedStream, LocalStream, RangeFile
from shardline.sources.storage.turns import at_once, waiting
from shardline.sources.storage.urls import is_command, join, redact, scheme
from shardline.sources.storage.versions import Versions

_DIRECT = 4 << 20  # `read` fetches up to so much on the caller's thread


class _Pool:
    """The threads, budget and connections of one process."""

    def __init__(self, transport: Transport) -> None:
        self.fetcher = Fetcher(transport.read_ahead, transport.connections)
        lazy = transport.lazy_connections or 4 * transport.connections
        self.clients = Clients(max(transport.connections, lazy))
        self.permits = threading.Semaphore(lazy)  # for the requests of lazy files
        self.users: weakref.WeakSet[_Live] = weakref.WeakSet()
        self.lock = threading.Lock()


class _Group:
    """What storages share. State is kept by process id, so that a forked child never touches its parent's."""

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self._pools: dict[int, _Pool] = {}

    def pool(self) -> _Pool:
        return self._pools.get(os.getpid()) or self._pools.setdefault(os.getpid(), _Pool(self.transport))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Group, (self.transport,)


class _Live:
    """One storage in one process, from its first use until `close()`."""

    def __init__(self, session: Session, pool: _Pool, cache: CacheFolder | None) -> None:
        self.session, self.pool, self.cache = session, pool, cache
        self.streams: weakref.WeakSet[ByteStream] = weakref.WeakSet()
        self.calls: set[Cancel] = set()

    def reader(self, session: Session, url: str, start: int, stop: int | None) -> Reading:
        if self.cache is None or is_command(url):
            return Reader(session, url, start, stop)
        return cached_reader(session, self.cache, url, start, stop)

    def read(self, reader: Callable[[int, int], Reading], start: int, stop: int) -> bytes:
        view, filled = memoryview(bytearray(max(0, stop - start))), 0
        with self.calling(), closing(reader(start, stop)) as reading:
            while count := reading.readinto(view[filled:]):
                filled += count
        return bytes(view[:filled])

    @contextmanager
    def calling(self) -> Iterator[Session]:
        """I/O on the caller's thread, which `close()` on another thread interrupts."""
        cancel = Cancel()
        self.calls.add(cancel)
        try:
            with Interruptible(cancel.set), cancel:
                yield self.session
        finally:
            self.calls.discard(cancel)

    def close(self) -> None:
        pool = self.pool
        with pool.lock:
            streams = list(self.streams)
        pool.fetcher.close(stream.feed for stream in streams if isinstance(stream, FetchedStream))
        for stream in streams:
            stream.close()
        for cancel in self.calls.copy():
            cancel.set()
        with pool.lock:
            pool.users.discard(self)
            if not pool.users:
                pool.fetcher.stop()
                pool.clients.close()


class Storage:
    """Reads, lists and writes by URL, with retries, read-ahead and an optional cache.

    It does no I/O and starts no thread until it is used. It is thread-safe, pickles, and works after a
    fork and after `close()`. Until `close()`, all reads of a URL see one version of the object, or raise. A branch on
    the Hub stays at one commit for as long as the storage lives, also in the processes that it is handed to.

    Args:
        options: fsspec's `storage_options`.
        cache: A `Cache`, or its folder.
        transport: How remote bytes are fetched.
        limits: Bounds on input.
        shared: Another storage, whose read-ahead budget, threads and connections this one uses too.
            Options, credentials, timeouts, cache and counters remain its own.
        commits: The commits to read on the Hub, if other storages must read the same.

    Attributes:
        counters: "requests", "bytes" and "retries" count traffic with the storage itself. "cache_hits" and
            "cache_misses" count runs of bytes, and "cache_bytes" is what the cache served.
    """

    def __init__(
        self,
        options: Mapping[str, Any] | None = None,
        cache: Cache | str | os.PathLike[str] | None = None,
        transport: Transport | None = None,
        limits: Limits = Limits(),  # noqa: B008
        *,
        shared: Storage | None = None,
        commits: Commits | None = None,
    ) -> None:
        if not isinstance(options, Mapping | None):
            raise UsageError(f"storage_options is a dict, not {type(options).__name__}.")
        if not isinstance(transport, Transport | None):
            raise UsageError(f"transport is an sl.Transport(...), not {type(transport).__name__}.")
        self.cache = cache if cache is None or isinstance(cache, Cache) else Cache(cache)
        self.transport, self.limits = transport or Transport(), limits
        self.counters: Counter[str] = Counter()
        self.commits = commits or Commits()
        self._options, self._warned = dict(options or {}), set[str]()
        self._group: _Group = shared._group if shared else _Group(self.transport)
        self._made = time.time_ns()
        self._lives: dict[int, _Live] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_lives": {}, "counters": Counter()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update({"commits": Commits(), "_warned": set()} | state)  # an earlier release's has neither

    def _live(self) -> _Live:
        process = os.getpid()
        if live := self._lives.get(process):
            return live
        pool = self._group.pool()
        session = Session(self._options, self.transport, self.counters, pool.clients, self.commits, self._warned)
        cache = CacheFolder(self.cache, self._made, session.warn_once) if self.cache else None
        with pool.lock:
            live = self._lives.setdefault(process, _Live(session, pool, cache))
            pool.users.add(live)
        return live

    def expand(
        self, urls: patterns.Urls, suffixes: tuple[str, ...], listings: dict[str, set[str]] | None = None
    ) -> list[str]:
        """The URLs named by braces, globs, lists, "::" and folders (their files with these suffixes).

        Lists and braces keep their order; globs and folders come in natural order, and must match something.
        `listings` gets all the names in each folder that was listed, under the folder's URL with a final "/".
        """

        def entries(folder: str) -> list[Entry]:
            found = self.entries(folder)
            if listings is not None:
                listings[join(folder, "") or "./"] = {entry.name for entry in found}
            return found

        return patterns.expand(urls, suffixes, self.limits, entries, self.exists)

    def pin(self, urls: Iterable[str]) -> None:
        """Settle the commit of each branch among `urls` now, and not when it is first read."""
        for url in {url.rpartition("/")[0]: url for url in urls if url.startswith("hf://")}.values():
            with self._live().calling() as session, suppress(NotFoundError):  # reading it raises
                session.call(url, lambda backend, fresh: backend.pinned(fresh))

    def stat(self, url: str, *, pin: bool = True) -> Stat:
        """The object's size and version now, to which `pin` holds later reads. `NotFoundError`: it is truly absent."""
        with self._live().calling() as session:
            stat = session.stat(url)
            if pin:
                session.versions.setdefault(url, stat)
            return stat

    def seen(self, url: str) -> Stat:
        """The size and version that all reads of `url` are held to. Only the first call can cost a request."""
        known = self._live().session.versions.get(url)
        if known is not None and known.size is not None:
            return known
        with waiting(), self._live().calling() as session:
            return session.seen(url)

    def first_sight(self, url: str, count: int) -> tuple[Stat, bytes] | None:
        """Learn what `seen` tells by asking for the first `count` bytes. None if no such request was due."""
        live, head = self._live(), list[bytes]()
        if self.cache or url in live.session.versions:  # A cache may hold the bytes.
            return None
        session = live.session.by_ranges(url)

        def read() -> None:
            with live.pool.permits:
                head.append(live.read(partial(Reader, session, url), 0, count))

        with waiting(), live.calling():
            stat = session.seen(url, read)
        return (stat, head[0]) if head else None

    def era(self) -> object:
        """Stays the same until the versions that were seen are forgotten."""
        return self._live().session.versions.era

    def forget_versions(self) -> None:
        """Take each object as it is when it is next seen. Only for a storage that has no stream open."""
        if live := self._lives.get(os.getpid()):
            live.session.versions = Versions()

    def count(self, counts: Mapping[str, int]) -> None:
        """Add to `counters` what was read past this storage, or by a copy in another process."""
        for name, amount in counts.items():
            self._live().session.count(name, amount)

    def exists(self, url: str) -> bool:
        """Whether the object is there. If that cannot be found out, it raises."""
        try:
            with self._live().calling() as session:
                session.stat(url)
        except NotFoundError:
            return False
        return True

    def read(self, url: str, start: int = 0, stop: int | None = None) -> bytes:
        """The bytes `[start, stop)`: fewer only where the object ends."""
        if stop is None or stop - start > _DIRECT:
            with self.open(url, start, stop) as stream:
                return stream.readall()
        _check_range(url, start)
        live = self._live()
        return live.read(partial(Reader if self.is_direct(url) else live.reader, live.session, url), start, stop)

    def read_ranges(self, url: str, ranges: Sequence[tuple[int, int]], version: Stat) -> list[bytes]:
        """The bytes of ranges that lie within this `version` of the object. Remote ones are asked for all at once."""
        live = self._live()
        if self.is_direct(url):
            found = live.session.call(url, lambda *_: live.session.local.read_ranges(url, ranges, version))
            live.session.count("bytes", sum(map(len, found)))
        else:
            reader = partial(live.reader, live.session.by_ranges(url, version), url)

            def fetch(span: tuple[int, int]) -> bytes:
                with live.pool.permits:
                    return live.read(reader, *span)

            cuts = [[(at, min(at + _DIRECT, stop)) for at in range(start, stop, _DIRECT)] for start, stop in ranges]
            with waiting():
                pieces = iter(at_once(fetch, [span for spans in cuts for span in spans], helps=True))
            found = [b"".join(islice(pieces, len(spans))) for spans in cuts]
        if any(len(data) != stop - start for data, (start, stop) in zip(found, ranges)):
            raise replaced(url)
        return found

    def open(self, url: str, start: int = 0, stop: int | None = None, *, needs_ranges: bool = False) -> ByteStream:
        """A stream of `[start, stop)`. A remote one starts to read ahead; errors come when it is read."""
        _check_range(url, start)
        live = self._live()
        stream: ByteStream
        if self.is_direct(url):
            stream = LocalStream(live.session, url, start, stop)
        else:
            session = live.session.by_ranges(url) if needs_ranges else live.session
            # Standard input can be read only once, so a stream that is merely opened must leave it alone.
            feed = live.pool.fetcher.open(partial(live.reader, session, url), start, stop, eager=url != "-")
            stream = FetchedStream(live.pool.fetcher, feed)
        with live.pool.lock:
            live.streams.add(stream)
        return stream

    def is_direct(self, url: str) -> bool:
        """Whether `url` is read on the caller's thread, so that opening it early gains nothing."""
        return self.is_local(url) and not (self.cache and self.cache.local)

    def file(self, url: str) -> BinaryIO:
        """A seekable, read-only file."""
        return cast(BinaryIO, RangeFile(partial(self.read, url), partial(self._size, url)))

    def _size(self, url: str) -> int:
        if (size := self.stat(url).size) is not None:
            return size
        with self.open(url) as stream:
            return sum(map(len, iter(stream.piece, b"")))

    def has_room(self) -> bool:
        """Whether the read-ahead budget has room for another stream, beyond what the open ones want."""
        return self._live().pool.fetcher.has_room()

    def is_local(self, url: str) -> bool:
        """Whether `url` is a path on this machine."""
        return scheme(url) == "file"

    def seekable(self, url: str) -> bool:
        """False for a `pipe:` command and for standard input."""
        return not is_command(url)

    def entries(self, url: str) -> list[Entry]:
        """A folder's files and folders, in natural order. A missing folder raises."""
        with self._live().calling() as session:
            entries = session.call(url, lambda backend, fresh: backend.entries(fresh))
        plain = {entry for entry in entries if entry.name not in ("", ".", "..") and "/" not in entry.name}
        return sorted(plain, key=lambda entry: (patterns.natural(entry.name), entry.is_folder))

    def listdir(self, url: str) -> list[str]:
        """The URLs of a folder's files and folders, in natural order. A missing folder raises."""
        return [join(url, entry.name) for entry in self.entries(url)]

    def walk(self, url: str) -> Iterator[str]:
        """The URLs of all files below a folder, in natural order."""
        for name, is_folder, _ in self.entries(url):
            if is_folder:
                yield from self.walk(join(url, name))
            else:
                yield join(url, name)

    def remove(self, url: str) -> None:
        """Delete an object. `NotFoundError` if there is none."""
        with self._live().calling() as session:
            session.call(url, lambda backend, fresh: backend.remove(fresh))
            session.versions.pop(url, None)

    def create(self, url: str, overwrite: bool = False) -> PendingFile:
        """A file that appears under `url`, whole, on commit. Missing folders are made.

        Unless `overwrite`, a file that exists now or by then raises an error that is both a
        `FileExistsError` and a `UsageError`.
        """
        session = self._live().session
        if self.is_local(url):
            file, path, publish = session.local.create(url, overwrite)
        else:
            if not session.backend(url).writable:
                raise read_only(url)
            if not overwrite and self.exists(url):
                raise exists_error(url)
            file, path = tempfile.TemporaryFile(buffering=0), None  # noqa: SIM115
            publish = partial(self._upload, url, file, overwrite)

        def commit() -> None:
            publish()
            self._live().session.versions.pop(url, None)

        return PendingFile(url, file, path, commit)

    def _upload(self, url: str, file: BinaryIO, overwrite: bool) -> None:
        with self._live().calling() as session:
            session.backend(url).upload(url, file, overwrite, lambda step: session.call(url, lambda *_: step()))

    def close(self) -> None:
        """End this storage's streams and forget versions. The last of a sharing group ends the threads."""
        if live := self._lives.pop(os.getpid(), None):
            live.close()

    def __enter__(self) -> Storage:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _check_range(url: str, start: int) -> None:
    if start < 0:
        raise UsageError(f"{redact(url)} has no byte {start}. Offsets count from the start of the object.")
