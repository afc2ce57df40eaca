"""A fresh interpreter that runs functions on request, and can be frozen with all its children."""

from __future__ import annotations

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any

import psutil

from benchmarks.harness.environments import ROOT, Environment

PATIENCE = 300


class Failed(Exception):
    """A call raised, hung or died. The last line of the message says which."""


class Process:
    """A context manager. What the process prints is shown only if it dies."""

    def __init__(self, environment: Environment, cores: Sequence[int]) -> None:
        self._pipe, theirs = Pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (closed on exit)
        self._child = subprocess.Popen(
            [environment.python, "-m", "benchmarks.harness.worker", *map(str, [theirs.fileno(), *cores])],
            cwd=ROOT,
            env=environment.variables,
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        theirs.close()
        self.pid = self._child.pid
        self._frozen: list[psutil.Process] = []

    def call(self, function: Callable[..., Any] | str, *args: Any, **kwargs: Any) -> Any:
        """Run a module-level function there, given as itself or as "module:name"."""
        self.send(function, *args, **kwargs)
        return self.receive()

    def send(self, function: Callable[..., Any] | str, *args: Any, **kwargs: Any) -> None:
        """Begin a call."""
        name = function if isinstance(function, str) else f"{function.__module__}:{function.__name__}"
        self._pipe.send((*name.split(":"), args, kwargs))

    def receive(self, meanwhile: Callable[[], None] = lambda: None) -> Any:
        """Wait for the call's result, calling `meanwhile` a few times a second."""
        deadline = time.monotonic() + PATIENCE
        while not self._pipe.poll(0.2):
            if self._child.poll() is not None:
                raise self._death()
            if time.monotonic() > deadline:
                raise Failed(f"no answer in {PATIENCE} s")
            meanwhile()
        try:
            succeeded, result = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise self._death() from None
        if not succeeded:
            raise Failed(result.strip())
        return result

    def _death(self) -> Failed:
        status = self._child.wait()
        self._output.seek(0)
        output = self._output.read()[-4000:].decode(errors="replace")
        return Failed(f"{output}\nthe process ended with status {status}")

    def family(self) -> list[psutil.Process]:
        """The process and its descendants."""
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(self.pid)
            return [parent, *parent.children(recursive=True)]
        return []

    def freeze(self) -> None:
        """Stop the whole family, so that it can neither work ahead nor disturb another."""
        self._signal(signal.SIGSTOP)  # the group first: listing the family takes milliseconds
        self._frozen = self.family()
        self._signal(signal.SIGSTOP)

    def thaw(self) -> None:
        """Undo `freeze`."""
        self._signal(signal.SIGCONT)
        self._frozen = []

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.pid, number)
        for member in self._frozen:
            with suppress(psutil.NoSuchProcess):
                member.send_signal(number)

    def dismiss(self) -> None:
        """Ask the process to leave, without waiting for it."""
        self.thaw()
        with suppress(OSError):
            self._pipe.send(None)

    def __enter__(self) -> Process:
        return self

    def __exit__(self, *_: object) -> None:
        family = self.family()
        self.dismiss()
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(10)
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        self._child.wait()
        self._pipe.close()
        self._output.close()
