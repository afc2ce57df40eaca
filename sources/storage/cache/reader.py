"""Read through the cache: extents from the disk, and the gaps between them from the storage."""

from __future__ import annotations

import io
import os
from contextlib import suppress

from shardline.sources.storage.cache.folder import GRAIN, REGION, CacheFolder, Draft
from shardline.sources.storage.reader import Reader, Reading
from shardline.sources.storage.session import Session
from shardline.sources.storage.urls import redact


def cached_reader(session: Session, folder: CacheFolder, url: str, start: int, stop: int | None) -> Reading:
    stat = session.versions.get(url) or session.versions.setdefault(url, session.stat(url))
    if stat.size is None or stat.version is None:
        session.warn_once(
            "cache version",
            f"{redact(url)} is not cached: its storage tells no size or no version (ETag or "
            "Last-Modified; none counts under version_by='size'), so a stale copy could not be told from a good one.",
        )
        return Reader(session, url, start, stop)
    return CachedReader(session, folder, folder.locate(url, stat), url, start, stop, stat.size)


class CachedReader:
    """A `Reading` that works through one run of bytes at a time: a hit or a gap."""

    def __init__(
        self,
        session: Session,
        folder: CacheFolder,
        stem: str,
        url: str,
        start: int,
        stop: int | None,
        size: int,
    ) -> None:
        self.position, self.stop, self.ranged = start, stop, True
        self.size: int | None = size
        self._session, self._folder, self._stem, self._size = session, folder, stem, size
        self._source = Reader(session, url, start, stop)
        self._hit: io.FileIO | None = None
        self._draft: Draft | None = None
        self._run_stop = 0
        self._damaged: set[str] = set()

    def readinto(self, buffer: memoryview) -> int:
        stop = self._size if self.stop is None else min(self.stop, self._size)
        while self.position < stop:
            if self.position >= self._run_stop:
                self._begin_run(stop)
            view = buffer[: self._run_stop - self.position]
            if count := self._read_hit(self._hit, view) if self._hit else self._read_gap(view):
                self.position += count
                return count
        return 0

    def _begin_run(self, stop: int) -> None:
        self._end_run()
        at = self.position
        gap_stop = min(-(-stop // GRAIN) * GRAIN, (at // REGION + 1) * REGION, self._size)
        for first, last, path in self._folder.extents(self._stem, at):
            if first > at:
                gap_stop = min(gap_stop, first)
                break
            if at < last and path not in self._damaged and self._open_hit(path, first, last):
                self._run_stop = min(last, stop)
                self._session.count("cache_hits")
                return
        self._session.count("cache_misses")
        self._run_stop = min(gap_stop, stop)
        if not self._source.ranged and self._source.position > at:
            self._source.close()  # it has read on to the end of a grain, and cannot go back
        gap_start = at // GRAIN * GRAIN
        if self._source.ranged or self._source.position <= gap_start:
            self._draft = self._folder.draft(self._stem, gap_start, gap_stop)
        self._source.position = gap_start if self._draft else at
        self._source.stop = max(self._run_stop, self._draft.stop if self._draft else 0)
        self._store_until(at)

    def _open_hit(self, path: str, first: int, last: int) -> bool:
        try:
            self._hit = io.FileIO(path)
            if os.fstat(self._hit.fileno()).st_size == last - first:
                self._hit.seek(self.position - first)
                with suppress(OSError):
                    os.utime(path)
                return True
            os.unlink(path)
        except OSError:
            pass  # evicted since the listing, or unreadable: the storage still has it
        self._end_run()
        return False

    def _read_hit(self, hit: io.FileIO, view: memoryview) -> int:
        with suppress(OSError):
            if count := hit.readinto(view):
                self._session.count("cache_bytes", count)
                return count
        self._damaged.add(str(hit.name))
        self._run_stop = 0
        return 0

    def _read_gap(self, view: memoryview) -> int:
        count = self._fetch(view)
        if self._draft and self.position + count == self._run_stop:
            self._store_until(self._draft.stop)
        return count

    def _store_until(self, offset: int) -> None:
        """Fetch the part of a grain that only the cache wants."""
        while self._source.position < offset:
            self._fetch(memoryview(bytearray(offset - self._source.position)))

    def _fetch(self, view: memoryview) -> int:
        count = self._source.readinto(view)
        self.ranged = self._source.ranged
        if self._draft is not None:
            try:
                self._draft.write(view[:count])
            except OSError as error:
                self._end_run()
                self._folder.failed(error)
            else:
                if self._draft.position == self._draft.stop:
                    self._draft = None
        return count

    def _end_run(self) -> None:
        if self._hit is not None:
            self._hit.close()
        if self._draft is not None:
            self._draft.discard()
        self._hit = self._draft = None

    def close(self) -> None:
        self._end_run()
        self._source.close()
