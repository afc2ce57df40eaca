"""The files that `gopen` gives for downloads and commands."""

from __future__ import annotations

import io
import shlex
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from shardline.sources.errors import ShardlineError, UsageError
from shardline.sources.storage import Cache, Storage, redact
from shardline.webdataset.errors import also
from shardline.webdataset.utils import secure


class Download(io.RawIOBase):
    """A stream that takes its storage's threads with it when it closes."""

    def __init__(self, url: str, cache: Cache | None = None) -> None:
        self._storage = Storage(cache=cache)
        self._stream = self._storage.open(url)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._stream.readinto(buffer)

    def close(self) -> None:
        self._storage.close()
        super().close()


class _Upload(io.RawIOBase):
    """A command's standard input. Closing waits for the command, and raises if it failed."""

    def __init__(self, url: str) -> None:
        self._url = url
        self.process: Any = subprocess.Popen(url.removeprefix("pipe:"), shell=True, stdin=subprocess.PIPE)

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        return int(self.process.stdin.write(data))

    def close(self) -> None:
        if self.closed:
            return
        super().close()
        delivered = False
        with suppress(BrokenPipeError):
            self.process.stdin.close()
            delivered = True
        if (status := self.process.wait()) or not delivered:
            message = f"{redact(self._url)} ended with status {status}, so its output is incomplete."
            raise also(ShardlineError(message), OSError)


def check_allowed(url: str) -> None:
    """Refuse a `pipe:` command under `WDS_SECURE`."""
    if secure():
        raise UsageError(f"WDS_SECURE is set, so {redact(url)} is not run.")


class Pipe(io.BufferedIOBase):
    """A command's output or input as a file. Failure always raises, and the other keywords have no effect."""

    stream: Any = None

    def __init__(self, command: str | Sequence[str], mode: str = "rb", bufsize: int = 8192, **kw: Any) -> None:
        check_allowed(url := "pipe:" + (command if isinstance(command, str) else shlex.join(command)))
        size = max(bufsize, io.DEFAULT_BUFFER_SIZE)
        self.stream = _Upload(url) if mode[0] == "w" else io.BufferedReader(Download(url), size)

    def readable(self) -> bool:
        return not self.writable()

    def writable(self) -> bool:
        return isinstance(self.stream, _Upload)

    def read(self, size: int | None = -1) -> Any:
        return self.stream.read(size)

    def read1(self, size: int = -1) -> Any:
        return self.stream.read1(size)

    def peek(self, size: int = 0) -> Any:
        return self.stream.peek(size)

    def readline(self, size: int | None = -1) -> Any:
        return self.stream.readline(size)

    readLine = readline

    def write(self, data: Any) -> int:
        return int(self.stream.write(data))

    def check_status(self) -> None:
        """Raise if the command has failed. What it printed before that is read first."""
        if self.closed:
            return
        if self.readable():
            self.peek(1)
        elif self.stream.process.poll():
            self.close()

    def wait_for_child(self) -> None:
        """Let the command end, and raise if it fails. Its unread output stays readable; its input is closed."""
        if self.closed or self.writable():
            self.close()
            return
        with self.stream as output:
            rest: Any = io.BytesIO(output.read())
        self.stream = io.BufferedReader(rest)

    def close(self) -> None:
        super().close()
        if self.stream is not None:
            self.stream.close()


def set_options(
    obj: Any, timeout: Any = None, ignore_errors: Any = None, ignore_status: Any = None, handler: Any = None
) -> bool:
    """Whether `obj` is a `Pipe`. A request to overlook its failure is refused, and the rest has no effect."""
    if isinstance(obj, Pipe) and (ignore_errors or set(ignore_status or ()) - {0}):
        raise UsageError(
            "A command that fails may have left samples out, so its failure is never ignored. Pass the dataset a "
            "handler, such as warn_and_continue, or end the command with `|| true`."
        )
    return isinstance(obj, Pipe)
