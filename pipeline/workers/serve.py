"""The other side of `launch`: the interpreter that forks the workers, and their loop."""

from __future__ import annotations

import gc
import importlib
import os
import select
import signal
import socket
import sys
from contextlib import suppress
from typing import Any, NoReturn

from shardline.sources.errors import cause_of
from shardline.workers.wire import Connection, RemoteTraceback, pack


def main(ends: list[int], imports: list[str]) -> NoReturn:
    """Serve on these sockets: one for each worker, and then the lifeline to the caller."""
    *connections, lifeline = (Connection(socket.socket(fileno=end)) for end in ends)
    parent, workers = os.getppid(), dict[int, int]()
    try:
        for name in imports:
            importlib.import_module(name)
        set_up = lifeline.receive()
        gc.freeze()  # Or the collector would copy every shared page.
        lifeline.send(pack(None))
        for number, connection in enumerate(connections):
            if (pid := os.fork()) == 0:
                for other in connections[number + 1 :]:
                    other.close()
                _work(connection, lifeline, set_up, number)
            workers[pid] = number
            connection.close()
        _supervise(lifeline, workers, parent)
    except BaseException as error:
        _report(lifeline, "The workers", f"could not start: {cause_of(error)}", error)
    finally:
        for pid in workers:
            os.kill(pid, signal.SIGKILL)
        for pid in workers:
            os.waitpid(pid, 0)
        os._exit(0)


def _supervise(lifeline: Connection, workers: dict[int, int], parent: int) -> None:
    """Return when the caller is gone or a worker has died."""
    closing = select.poll()
    closing.register(lifeline.socket, select.POLLIN)
    # A forked child of the caller may keep the lifeline open, so the parent is watched too.
    while os.getppid() == parent and not closing.poll(50):
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid in workers:
            code = os.waitstatus_to_exitcode(status)
            how = f"exited with code {code}" if code >= 0 else f"was killed by {signal.Signals(-code).name}"
            hint = ". The system does that when memory runs out" * (code == -signal.SIGKILL)
            return _report(lifeline, f"Worker {workers.pop(pid)}", how + hint)
    return None


def _report(lifeline: Connection, who: str, what: str, error: BaseException | None = None) -> None:
    with suppress(OSError):
        lifeline.send(pack((who, what, error and RemoteTraceback.of(error))))


def _work(connection: Connection, lifeline: Connection, set_up: Any, number: int) -> NoReturn:
    code = 1
    try:
        answer = set_up(number, lambda note: connection.send(pack(("note", note))))
        while True:
            try:
                request = connection.receive()
            except (EOFError, ConnectionError):
                break
            result = answer(request)
            try:
                reply = pack(("result", result))
            except Exception as error:
                reply = pack(("unsendable", cause_of(error)))
            del request, result
            sys.stdout.flush()  # Workers are killed, so what user code printed cannot wait.
            with suppress(ConnectionError):
                connection.send(reply)
            del reply
        code = 0
    except BaseException as error:
        _report(lifeline, f"Worker {number}", f"failed: {cause_of(error)}", error)
    finally:
        os._exit(code)
