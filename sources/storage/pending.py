"""A file that appears whole under its name, or not at all."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO

from shardline.sources.errors import UsageError
from shardline.sources.storage.urls import redact

_WRITE_BACK_BYTES = 8 << 20


class ExistsError(UsageError, FileExistsError):
    """A write would replace a file."""


def exists_error(url: str) -> ExistsError:
    return ExistsError(f"{redact(url)} exists. Choose another name, or pass overwrite=True.")


class PendingFile:
    """Bytes that get their name on `commit()`. As a context manager it commits on success only.

    One that is dropped without a commit is discarded.
    """

    def __init__(self, url: str, file: BinaryIO, path: str | None, publish: Callable[[], None]) -> None:
        """Writes go to `file`, which lies at `path`, if anywhere, until `publish` has given it its name."""
        self._name, self._file, self._publish = redact(url), file, publish
        self._clean = weakref.finalize(self, _remove, file, path, os.getpid())
        self._committed, self._local, self._unwritten = False, path is not None, 0

    def write(self, data: bytes | bytearray | memoryview) -> int:
        """Append all of `data`. After a failure nothing can be committed."""
        self._check_open()
        view = memoryview(data).cast("B") if len(data) else memoryview(b"")
        done = 0
        try:
            while done < len(view):
                done += self._file.write(view[done:])
        except BaseException:
            self.discard()
            raise
        self._unwritten += done
        if self._unwritten >= _WRITE_BACK_BYTES and self._local and hasattr(os, "posix_fadvise"):
            # This advice starts the disk on what is new, so that the sync at the end has little to wait for.
            with suppress(OSError):
                start = self._file.tell() - self._unwritten
                os.posix_fadvise(self._file.fileno(), start, self._unwritten, os.POSIX_FADV_DONTNEED)
            self._unwritten = 0
        return done

    def commit(self) -> None:
        """Give the file its name."""
        if self._committed:
            return
        self._check_open()
        try:
            self._publish()
            self._committed = True
        finally:
            self._clean()

    def discard(self) -> None:
        """Drop what was written. After a commit this does nothing."""
        self._clean()

    def _check_open(self) -> None:
        if not self._clean.alive:
            raise UsageError(f"{self._name} is already {'committed' if self._committed else 'discarded'}.")

    def __enter__(self) -> PendingFile:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if kind is None and self._clean.alive:
            self.commit()
        else:
            self.discard()


def _remove(file: BinaryIO, path: str | None, owner: int) -> None:
    if os.getpid() == owner:  # a forked child must leave its parent's file alone
        with suppress(OSError):
            file.close()
        if path is not None:
            with suppress(OSError):
                os.unlink(path)
