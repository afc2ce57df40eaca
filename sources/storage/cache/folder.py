"""The cache's files: where they lie, how much they take, and which make way.

    shardline-cache-1/ledger                                        bytes in use; also the lock
    shardline-cache-1/DATASET/used                                  when the dataset was last read
    shardline-cache-1/DATASET/OBJECT/VERSION-REGION/START-STOP      bytes [START, STOP) of the object

An extent is written under another name and renamed when whole. Room is booked before it is written,
so a kill makes the ledger too high, never too low, and a recount mends it.
"""

from __future__ import annotations

import fcntl
import hashlib
import io
import os
import re
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple
from urllib.parse import unquote

from shardline.sources.storage.backends.base import Stat
from shardline.sources.storage.settings import Cache
from shardline.sources.storage.urls import local_path, redact, scheme, split_query

GRAIN = 32 << 10  # extents start and stop at multiples of this, so that small reads make few files
REGION = 32 << 20  # no extent crosses a multiple of this, so that a lookup lists one small folder
_IDLE_NS = 7 * 24 * 3600 * 10**9
_PAUSE_SECONDS = 30.0  # between recounts that free nothing, and after a write has failed
_EXTENT = re.compile(r"(\d+)-(\d+)(\.[0-9a-f]{12}\.tmp)?")
_DIGEST = re.compile(r"[0-9a-f]{32}(-\d+)?")
_SIGNATURE = re.compile(
    r"x-(amz|goog|oss)-.*|.*(signature|token|accesskeyid|accessid|api_?key)|expires|policy|key-pair-id"
    r"|sig|s[eprtv]|spr|srt|ss|sip|sk[a-z]+|auth|authorization|hmac|md5|jwt",
    re.IGNORECASE,
)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:32]


def _cost(length: int) -> int:
    return -(-length // 4096) * 4096


class _File(NamedTuple):
    used: int
    path: str
    cost: int
    unwanted: bool


class Draft:
    """An extent that is being written."""

    def __init__(self, folder: str, start: int, stop: int) -> None:
        self.position, self.stop = start, stop
        self._final = os.path.join(folder, f"{start}-{stop}")
        self._path = f"{self._final}.{secrets.token_hex(6)}.tmp"
        os.makedirs(folder, exist_ok=True)
        self._file = io.FileIO(self._path, "x")
        with suppress(OSError):
            fcntl.flock(self._file, fcntl.LOCK_EX)  # tells a recount that the writer lives

    def write(self, data: memoryview) -> None:
        """Append `data`, as far as there is room. The last byte gives the extent its name."""
        data = data[: self.stop - self.position]
        self.position += len(data)
        while data:
            data = data[self._file.write(data) :]
        if self.position == self.stop:
            os.fsync(self._file.fileno())
            os.replace(self._path, self._final)
            self._file.close()

    def discard(self) -> None:
        if not self._file.closed:
            with suppress(OSError):
                os.unlink(self._path)
            with suppress(OSError):
                self._file.close()


class CacheFolder:
    """A full cache keeps what it has: under a cyclic read, replacing the oldest would never give a hit.

    Only datasets that nobody has read since `since`, and extents long unused, make way.
    """

    def __init__(self, cache: Cache, since: int, warn_once: Callable[[str, str], None]) -> None:
        self._root = os.path.join(os.path.abspath(os.path.expanduser(cache.directory)), "shardline-cache-1")
        self._limit, self._since, self._warn_once = cache.max_bytes, since, warn_once
        self._next_recount = self._next_write = 0.0

    def locate(self, url: str, stat: Stat) -> str:
        """The stem of the object's folders. It marks the dataset as in use, and drops other versions."""
        head, query = split_query(url)
        head = os.path.abspath(local_path(url)) if scheme(url) == "file" else redact(head)
        kept = [part for part in query[1:].split("&") if not _SIGNATURE.fullmatch(unquote(part.split("=")[0]))]
        dataset = os.path.join(self._root, _digest(re.sub(r"\d[^/]*$", "", head)))
        folder = os.path.join(dataset, _digest(f"{head}?{'&'.join(filter(None, kept))}"))
        version = _digest(f"{stat.size} {stat.version}")
        with suppress(OSError):
            os.makedirs(dataset, exist_ok=True)
            with open(os.path.join(dataset, "used"), "ab") as mark:
                os.utime(mark.fileno(), ns=(time.time_ns(),) * 2)
            if old := [path for path in _folders(folder) if not os.path.basename(path).startswith(version)]:
                with self._ledger() as used:
                    used[0] -= sum(_delete(file) for path in old for file in _files(path, unwanted=True))
        return os.path.join(folder, version)

    def extents(self, stem: str, offset: int) -> list[tuple[int, int, str]]:
        """The whole extents in the region of `offset`, by start."""
        folder = f"{stem}-{offset // REGION}"
        try:
            found = [_EXTENT.fullmatch(name) for name in os.listdir(folder)]
        except OSError:
            return []
        return sorted((int(m[1]), int(m[2]), f"{folder}/{m[0]}") for m in found if m and not m[3])

    def draft(self, stem: str, start: int, stop: int) -> Draft | None:
        """Room for as much of `[start, stop)` as fits."""
        if time.monotonic() < self._next_write:
            return None
        try:
            with self._ledger() as used:
                if used[0] + _cost(stop - start) > self._limit and time.monotonic() >= self._next_recount:
                    used[0] = self._make_room(_cost(stop - start))
                free = self._limit - used[0]
                if _cost(stop - start) > free:
                    stop = start + free // GRAIN * GRAIN
                if stop <= start:
                    if self._limit < GRAIN:
                        self._warn_once(
                            "cache size",
                            f"The cache {self._root} caches nothing of a file above its max_bytes={self._limit}. "
                            "That counts bytes: 50 GiB is 50 << 30.",
                        )
                    return None
                used[0] += _cost(stop - start)
                return Draft(f"{stem}-{start // REGION}", start, stop)
        except OSError as error:
            self.failed(error)
            return None

    def failed(self, error: OSError) -> None:
        self._next_write = time.monotonic() + _PAUSE_SECONDS
        self._warn_once(
            "cache write",
            f"The cache {self._root} cannot be written ({error.strerror}). Reading goes on without adding "
            "to it. Free some space, lower max_bytes, or choose another folder.",
        )

    @contextmanager
    def _ledger(self) -> Iterator[list[int]]:
        """Lock the cache against all threads and processes, and lend the count of bytes in use."""
        os.makedirs(self._root, exist_ok=True)
        ledger = os.open(os.path.join(self._root, "ledger"), os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(ledger, fcntl.LOCK_EX)
            text = os.pread(ledger, 20, 0)
            before = int(text) if len(text) == 20 and text.isdigit() else None
            used = [sum(file.cost for file in self._scan()) if before is None else before]
            yield used
            if used[0] != before:
                os.pwrite(ledger, b"%020d" % max(0, used[0]), 0)
        finally:
            with suppress(OSError):
                fcntl.flock(ledger, fcntl.LOCK_UN)  # closing is not enough if a fork has copied it
            os.close(ledger)

    def _scan(self) -> Iterator[_File]:
        for dataset in _folders(self._root):
            try:
                unwanted = os.stat(os.path.join(dataset, "used")).st_mtime_ns < self._since
            except OSError:
                unwanted = True
            for folder in _folders(dataset):
                for region in _folders(folder):
                    yield from _files(region, unwanted)

    def _make_room(self, needed: int) -> int:
        """Recount, delete what may go, and return the bytes in use."""
        began = time.monotonic()
        files = sorted(self._scan(), key=lambda file: (not file.unwanted, file.used))
        used = sum(file.cost for file in files)
        goal = self._limit - max(needed, self._limit // 10)  # so that recounts are few
        for file in files:
            idle = file.unwanted or file.used < self._since - _IDLE_NS
            if used > (goal if idle else self._limit) and not file.path.endswith(".tmp"):
                used -= _delete(file)
        if used > goal:
            self._next_recount = time.monotonic() + max(_PAUSE_SECONDS, 200 * (time.monotonic() - began))
        return used


def _folders(parent: str) -> list[str]:
    try:
        with os.scandir(parent) as found:
            return [e.path for e in found if _DIGEST.fullmatch(e.name) and e.is_dir(follow_symlinks=False)]
    except FileNotFoundError:
        return []


def _files(region: str, unwanted: bool) -> list[_File]:
    """A region's extents and drafts, without the drafts of dead writers, which it deletes."""
    files: dict[str, _File] = {}
    # A draft that is renamed during one listing may be missing from it, but not from two.
    for name in {*os.listdir(region), *os.listdir(region)}:
        if match := _EXTENT.fullmatch(name):
            path = os.path.join(region, name)
            if match[3] and _is_orphan(path):
                _delete(_File(0, path, 0, True))
                continue
            for candidate in (path, os.path.join(region, f"{match[1]}-{match[2]}")):
                with suppress(FileNotFoundError):
                    used = os.stat(candidate).st_mtime_ns
                    files[candidate] = _File(used, candidate, _cost(int(match[2]) - int(match[1])), unwanted)
                    break
    return list(files.values())


def _is_orphan(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:
        return False
    return os.path.exists(path)


def _delete(file: _File) -> int:
    try:
        os.unlink(file.path)
    except OSError:
        return 0
    with suppress(OSError):
        os.rmdir(os.path.dirname(file.path))
        os.rmdir(os.path.dirname(os.path.dirname(file.path)))
    return file.cost
