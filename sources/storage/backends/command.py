"""`pipe:` commands and standard input."""

from __future__ import annotations

import math
import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress

from shardline.sources.storage import cancel
from shardline.sources.storage.backends.base import Backend, Body, Entry, Failure, Stat
from shardline.sources.storage.settings import Transport

_POLL_SECONDS = 0.05


class _Input(Body):
    """What arrives on a descriptor. No failure is retried: a second run may print other bytes."""

    stat = Stat(None, None)
    ranged = False

    def __init__(self, descriptor: int, patience: float) -> None:
        self._descriptor, self._patience = descriptor, patience
        self._poll = select.poll()
        self._poll.register(descriptor, select.POLLIN)

    def readinto(self, buffer: memoryview) -> int:
        began = time.monotonic()
        while not self._poll.poll(_POLL_SECONDS * 1000):
            self._keep_waiting(began)
        try:
            return os.readv(self._descriptor, [buffer])
        except OSError as error:
            raise Failure(str(error.strerror)) from None

    def _keep_waiting(self, began: float) -> None:
        cancel.check()
        if time.monotonic() - began > self._patience:
            remedy = "To wait longer, pass transport=sl.Transport(deadline=...)"
            raise Failure(f"the command printed nothing for {self._patience:g} s. {remedy}")

    def close(self) -> None:
        pass


class _Output(_Input):
    def __init__(self, command: str, patience: float) -> None:
        read, write = os.pipe()
        try:
            # In a session of its own, so that closing ends every process of a shell pipeline.
            self._process = subprocess.Popen(
                command, shell=True, stdin=subprocess.DEVNULL, stdout=write, start_new_session=True
            )
        except (OSError, ValueError) as error:
            os.close(read)
            raise Failure(f"the command could not start ({type(error).__name__})") from None
        finally:
            os.close(write)
        super().__init__(read, patience)

    def readinto(self, buffer: memoryview) -> int:
        if count := super().readinto(buffer):
            return count
        began = time.monotonic()
        while self._process.returncode is None:
            self._keep_waiting(began)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_POLL_SECONDS)
        if code := self._process.returncode:
            how = f"exited with status {code}" if code > 0 else f"was killed by signal {-code}"
            raise Failure(f"the command {how}, so its output may be incomplete. See what it printed")
        return 0

    def close(self) -> None:
        if self._process.returncode is None:
            with suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        os.close(self._descriptor)


class Command(Backend):
    def __init__(self, transport: Transport) -> None:
        self._patience = max(transport.timeout, transport.deadline)

    def stat(self, url: str) -> Stat:
        return Stat(None, None)

    def get(self, url: str, start: int, stop: int | None, version: str | None) -> Body:
        if url != "-":
            return _Output(url.removeprefix("pipe:"), self._patience)
        try:
            return _Input(sys.stdin.fileno(), math.inf)
        except (OSError, ValueError, AttributeError):
            raise Failure("this process has no standard input") from None

    def entries(self, url: str) -> list[Entry]:
        raise Failure("a command is not a folder", status=404)
