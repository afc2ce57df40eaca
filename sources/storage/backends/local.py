"""Files of this machine."""

from __future__ import annotations

import errno
import io
import os
import secrets
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from shardline.sources.descriptors import read_at
from shardline.sources.storage.backends.base import Backend, Body, Entry, Failure, Stat, replaced
from shardline.sources.storage.pending import exists_error
from shardline.sources.storage.urls import local_path

_PASSING = {errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.ENOTCONN, errno.ECONNRESET}  # network mounts
_NO_LINKS = {errno.EPERM, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EMLINK, errno.EACCES}


def failure(error: OSError) -> Failure:
    missing = error.errno in (errno.ENOENT, errno.ENOTDIR)
    reason = error.strerror or type(error).__name__
    return Failure(reason, status=404 if missing else None, transient=error.errno in _PASSING)


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise failure(error) from None


def stat_of(result: os.stat_result) -> Stat:
    if not stat.S_ISREG(result.st_mode):
        return Stat(None, None)
    return file_stat(result.st_size, result.st_mtime_ns)


def file_stat(size: int, modified_ns: int) -> Stat:
    return Stat(size, f"{modified_ns:x}-{size:x}")


class FileBody(Body):
    """An open file, read from `start` on."""

    def __init__(self, url: str, start: int) -> None:
        with _translated():
            self.file = io.FileIO(local_path(url))
            self.stat = stat_of(os.fstat(self.file.fileno()))
            self.ranged = self.stat.size is not None
            if self.stat.size is not None:
                self.length = max(0, self.stat.size - start)
                self.file.seek(start)

    def readinto(self, buffer: memoryview) -> int:
        try:
            return self.file.readinto(buffer) or 0
        except OSError as error:
            raise failure(error) from None

    def close(self) -> None:
        self.file.close()


class Local(Backend):
    def stat(self, url: str) -> Stat:
        with _translated():
            return stat_of(os.stat(local_path(url)))

    def get(self, url: str, start: int, stop: int | None, version: str | None) -> FileBody:
        return FileBody(url, start)

    def read_ranges(self, url: str, ranges: Sequence[tuple[int, int]], version: Stat) -> list[bytes]:
        """The bytes of each range, provided that the file is still of this version."""
        with _translated():
            descriptor = os.open(local_path(url), os.O_RDONLY)
            try:
                pieces = [read_at(descriptor, start, stop) for start, stop in ranges]
                if stat_of(os.fstat(descriptor)) != version:
                    raise replaced(url)
            finally:
                os.close(descriptor)
        return pieces

    def entries(self, url: str) -> list[Entry]:
        with _translated(), os.scandir(local_path(url) or ".") as found:
            return [Entry(entry.name, entry.is_dir()) for entry in found]

    def remove(self, url: str) -> None:
        with _translated():
            os.unlink(local_path(url))

    def create(self, url: str, overwrite: bool) -> tuple[io.FileIO, str, Callable[[], None]]:
        """A hidden file beside `url`, its path, and the function that gives it its name."""
        path = os.path.abspath(local_path(url))
        if not overwrite and os.path.lexists(path):
            raise exists_error(url)
        folder, name = os.path.split(path)
        os.makedirs(folder, exist_ok=True)
        temporary = os.path.join(folder, f".{name[:50]}.{secrets.token_hex(6)}.tmp")
        file = io.FileIO(temporary, "x")  # unbuffered: a forked child would flush a buffer a second time

        def publish() -> None:
            os.fsync(file.fileno())
            file.close()
            if overwrite:
                os.replace(temporary, path)
            elif not _name_if_free(temporary, path):
                raise exists_error(url)

        return file, temporary, publish


def _name_if_free(temporary: str, path: str) -> bool:
    try:
        os.link(temporary, path)
        return True
    except FileExistsError:
        return False
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
    # Without hard links (FAT, many FUSE mounts), writers race for a folder that stands for the name.
    claim = os.path.join(os.path.dirname(path), f".{os.path.basename(path)}.claim")
    try:
        os.mkdir(claim)
    except FileExistsError:
        raise exists_error(claim) from None
    try:
        if os.path.lexists(path):
            return False
        os.rename(temporary, path)
        return True
    finally:
        with suppress(OSError):
            os.rmdir(claim)
