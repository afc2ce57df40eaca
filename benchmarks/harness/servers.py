"""The tests' servers, each in a process of its own."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from benchmarks.harness.bench import Bench
from benchmarks.harness.environments import ROOT, NotRun

_running = ExitStack()
_servers: list[Any] = []


def _of_the_tests(module: str) -> Any:
    if str(ROOT / "tests") not in sys.path:
        sys.path.append(str(ROOT / "tests"))
    return importlib.import_module(module)


def _serve(folder: Path, options: dict[str, Any]) -> str:
    _servers.append(_running.enter_context(_of_the_tests("faulty_http").serve(folder, **options)))
    return str(_servers[0].url)


def _counts() -> dict[str, int]:
    return {"requests": _servers[0].requests, "bytes": _servers[0].bytes_sent, **_servers[0].faults}


def _stop() -> None:
    _running.close()


class Faulty:
    """A context manager that serves a folder with the options of tests/faulty_http.py."""

    def __init__(self, bench: Bench, folder: Path, **options: Any) -> None:
        self._bench, self._folder, self._options = bench, folder, options

    def __enter__(self) -> Faulty:
        with ExitStack() as stack:
            self._process = stack.enter_context(self._bench.process())
            self.url: str = self._process.call(_serve, self._folder, self._options)
            stack.callback(self._process.call, _stop)
            self._stack = stack.pop_all()
        return self

    def counts(self) -> dict[str, int]:
        """The requests, the bytes sent and each kind of fault, so far."""
        return dict(self._process.call(_counts))

    def __exit__(self, *_: object) -> None:
        self._stack.close()


def _start(stack: ExitStack, server: Any) -> Any:
    try:
        return stack.enter_context(server)
    except FileNotFoundError as missing:
        raise NotRun(str(missing)) from None


@contextmanager
def nginx(folder: Path) -> Iterator[str]:
    """The URL of the folder. A frozen contender's connections have to outlast the others' turns."""
    with ExitStack() as stack:
        yield _start(stack, _of_the_tests("servers").nginx(folder, "send_timeout 1h; keepalive_timeout 1h;"))


@contextmanager
def cloud(name: str, files: Sequence[Path]) -> Iterator[Any]:
    """The tests' "seaweedfs", "gcs" or "azurite", whose bucket holds the files."""
    with ExitStack() as stack:
        server = _start(stack, getattr(_of_the_tests("servers"), name)())
        for file in files:
            server.put(file.name, file.read_bytes())
        yield server


def relayed(server: Any) -> Any:
    """A context manager for a proxy to a `cloud`, which lists the `requests` made with its `options`."""
    return _of_the_tests("relay").relayed(server)
