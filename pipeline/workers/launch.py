"""Starts worker processes, calls them, and ends them.

The caller has threads, so it is never forked. One fresh interpreter (see `serve`) loads the user's functions
and forks the workers, which share its memory and need no `__main__` guard.
"""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from shardline.sources.errors import UsageError, WorkerError, cause_of
from shardline.sources.threads import join
from shardline.workers.wire import Connection, pack

_START = "import sys; sys.path[:] = {path!r}; from shardline.workers.serve import main; main({ends!r}, {imports!r})"
# Each worker is one core's work, and thread pools would not survive the fork.
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES",
}


class Workers:
    """The workers of `owner`. If one dies or cannot start, all end, and `on_failure` hears why, with `remedy`.

    Attributes:
        started: Set once the workers can be called without a wait, or have failed.
    """

    def __init__(self, owner: str, remedy: str, on_failure: Callable[[BaseException], object] = id) -> None:
        self._owner, self._remedy, self._on_failure = owner, remedy, on_failure
        self._connections: list[Connection] = []
        self._process: subprocess.Popen[bytes] | None = None
        self._watcher = threading.Thread(target=self._watch, name="shardline-watch", daemon=True)
        self._set_up: list[Any] = []
        self.started = threading.Event()
        self._failure, self._forked = WorkerError(f"A worker process of {owner} went away. {remedy}"), False

    def start(self, count: int, set_up: list[Any], imports: Sequence[str] = ()) -> None:
        """Start `count` workers, without waiting for them. `imports` are loaded once for all.

        `set_up` is the `pack` of a function. Each worker calls it with its number and a function that sends notes to
        the caller, and gets the function that answers its requests.
        """
        pairs = [socket.socketpair() for _ in range(count + 1)]
        self._connections, ends = [Connection(ours) for ours, _ in pairs], [theirs.fileno() for _, theirs in pairs]
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START.format(path=list(map(str, sys.path)), ends=ends, imports=list(imports))],
                stdin=subprocess.DEVNULL,
                env=os.environ | _ENVIRONMENT,
                pass_fds=ends,
                start_new_session=True,  # Ctrl-C is the caller's to handle.
            )
        finally:
            for _, theirs in pairs:
                theirs.close()
        self._set_up = set_up
        self._watcher.start()

    def call(self, number: int, request: list[Any], on_note: Callable[[Any], object] = id) -> Any:
        """A worker's answer to the one element of `request`. That is taken out, so as to be freed once it is sent."""
        connection = self._connections[number]
        try:
            pieces = pack(request.pop())
        except Exception as error:
            raise UsageError(f"An item cannot be sent to a worker process: {cause_of(error)}.") from error
        try:
            connection.send(pieces)
            del pieces
            while (message := connection.receive())[0] == "note":
                on_note(message[1])
        except (EOFError, OSError):
            join([self._watcher], 5)  # It learns how the worker ended.
            raise self._failure from self._failure.__cause__
        if message[0] == "unsendable":
            raise UsageError(f"A result cannot be sent back from a worker process: {message[1]}.")
        return message[1]

    def _watch(self) -> None:
        """The last connection says when the workers are forked, and after that only that something has died."""
        lifeline, cause = self._connections[-1], None
        try:
            lifeline.send(self._set_up)
            self._set_up = []
            while (news := lifeline.receive()) is None:
                self._forked = True
                self.started.set()
            who, what, cause = news
        except (EOFError, OSError, ValueError):
            who, what = "The process that starts the workers", "died. Its output may say why"
        self._failure = WorkerError(f"{who} of {self._owner} {what}. {self._remedy}")
        self._failure.__cause__ = cause
        self._on_failure(self._failure)
        self.started.set()

    def close(self) -> None:
        """End the workers, whatever they are doing."""
        self.started.set()
        for connection in self._connections:
            with suppress(OSError):
                connection.socket.shutdown(socket.SHUT_RDWR)
        if self._process:
            # On seeing its connection close, it ends and reaps the workers. Until it has forked them, it is deaf.
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(0.5 * self._forked)
            if self._process.returncode != 0:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._process.pid, signal.SIGKILL)
                self._process.wait()
        join([self._watcher], 5)
        for connection in self._connections:
            connection.close()
