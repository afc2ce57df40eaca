"""The other side of `processes`: the interpreter that forks the workers, and their loop."""

from __future__ import annotations

import gc
import os
import select
import signal
import socket
import sys
from contextlib import suppress
from typing import Any, NoReturn

from shardline.sources.errors import UsageError, WorkerError
from shardline.stages.core.watchdog import Watchdog
from shardline.stages.work.program import Outcome, Runner
from shardline.stages.work.room import Slabs
from shardline.stages.work.wire import Line, pack, portable


def main(ends: list[int]) -> NoReturn:
    """Serve on these sockets: first the lifeline, then one for each worker."""
    lifeline, *lines = (Line(socket.socket(fileno=end)) for end in ends)
    parent = os.getppid()
    workers: dict[int, int] = {}
    try:
        import torch  # noqa: F401  (Once, before the fork. Its generator is seeded for user code.)

        stages, parallel, hang_seconds = lifeline.receive()
        gc.freeze()  # Or the collector would copy every shared page.
        for number, line in enumerate(lines):
            if (pid := os.fork()) == 0:
                for other in lines:
                    if other is not line:
                        other.close()
                Watchdog(stages, hang_seconds).start()
                _work(line, lifeline, Runner(stages, Slabs(), seeds_globals=True), parallel, number)
            workers[pid] = number
        for line in lines:
            line.close()
        _supervise(lifeline, workers, parent)
    except BaseException as error:
        _report(lifeline, error, "The workers of parallel() could not start")
    finally:
        for pid in workers:
            os.kill(pid, signal.SIGKILL)
        for pid in workers:
            os.waitpid(pid, 0)
        os._exit(0)


def _supervise(lifeline: Line, workers: dict[int, int], parent: int) -> None:
    """Return when the training process is gone or a worker has died."""
    # A forked child of the training process may keep the lifeline open, so the parent is watched too.
    while os.getppid() == parent and not select.select([lifeline.socket], [], [], 0.05)[0]:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid in workers:
            code = os.waitstatus_to_exitcode(status)
            how = f"exited with code {code}" if code >= 0 else f"was killed by {signal.Signals(-code).name}"
            hint = " The system does that when memory runs out." if code == -signal.SIGKILL else ""
            death = WorkerError(
                f"Worker {workers.pop(pid)} of parallel() {how}.{hint} To find the cause, run without parallel()."
            )
            with suppress(OSError):
                lifeline.send(pack((death, f"pid {pid}")))
            return


def _report(lifeline: Line, error: BaseException, what: str) -> None:
    with suppress(OSError):
        lifeline.send(pack((WorkerError(f"{what}: {type(error).__name__}: {error}"), portable(error)[1])))


def _work(line: Line, lifeline: Line, runner: Runner, parallel: Any, number: int) -> NoReturn:
    code = 1
    try:
        parallel.initialise(number)
        while True:
            try:
                program, items = line.receive()
            except (EOFError, ConnectionError):
                break
            reply = _reply(runner.run(program, items))
            del items
            sys.stdout.flush()  # Workers are killed, so what user code printed cannot wait.
            with suppress(ConnectionError):
                line.send(reply)
            del reply
        code = 0
    except BaseException as error:
        _report(lifeline, error, f"Worker {number} of parallel() failed")
    finally:
        os._exit(code)


def _reply(outcome: Outcome) -> list[Any]:
    tracebacks = []
    for report in outcome.reports:
        for index, fault in enumerate(report.faults):
            error, text = portable(fault.error)
            report.faults[index] = fault._replace(error=error)
            tracebacks.append(text)
    try:
        return pack((outcome, tracebacks))
    except Exception as error:
        refusal = UsageError(f'A result cannot be sent back from a worker process: {error}. Try mode="threads".')
        return pack((refusal, portable(error)[1]))
