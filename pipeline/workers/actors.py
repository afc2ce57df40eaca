"""Workers on a Ray cluster: the connection, the actor, and messages in the form that suits Ray's object store."""

from __future__ import annotations

import io
import logging
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from shardline.sources.errors import UsageError, cause_of
from shardline.sources.extras import require
from shardline.workers.wire import Pickler, RemoteTraceback

_APART_BYTES = 64 << 10  # Smaller arrays stay within the pickle.
_NO_CLUSTER = "No Ray cluster was found. Set RAY_ADDRESS, or start one with `ray start --head`."


def connect() -> bool:
    """Connect to a running cluster, and say whether this process had no connection yet. It never starts a cluster."""
    ray = require("ray", "ray")
    if ray.is_initialized():
        return False
    if os.environ.get("RAY_ADDRESS") == "local":  # Ray would start one.
        raise UsageError(_NO_CLUSTER)
    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address="auto", logging_level=logging.ERROR, log_to_driver=False)
    except ConnectionError:
        raise UsageError(_NO_CLUSTER) from None
    finally:
        # Ray puts in its own, and a trainer's may be there to save a checkpoint.
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
    return True


class Message(NamedTuple):
    """A pickle and its large arrays, which Ray hands over without copying."""

    pickled: bytes
    arrays: list[Any]

    @staticmethod
    def of(value: Any, pickler: type[Pickler] = Pickler) -> Message:
        """The message that holds `value`."""
        file, arrays = io.BytesIO(), []

        def stays(buffer: pickle.PickleBuffer) -> bool:
            if is_large := buffer.raw().nbytes >= _APART_BYTES:
                arrays.append(np.frombuffer(buffer.raw(), np.uint8))
            return not is_large

        pickler(file, protocol=5, buffer_callback=stays).dump(value)
        return Message(file.getvalue(), arrays)

    @property
    def nbytes(self) -> int:
        """Its size."""
        return len(self.pickled) + sum(map(len, self.arrays))

    def opened(self, empty: Callable[[int], Any] = lambda size: np.empty(size, np.uint8)) -> Any:
        """The value. Its arrays are copied to what `empty` gives, since the store's are read-only and take its room."""
        copies = [empty(len(array)) for array in self.arrays]
        for copy, array in zip(copies, self.arrays):
            copy[:] = array
        return pickle.loads(self.pickled, buffers=copies)


class Failure(NamedTuple):
    """An actor's answer when trying again would not help. `what` continues a sentence about the actor."""

    what: str
    cause: RemoteTraceback | None = None


class Actor:
    """One worker. Like a local one, it gets a function that is given its number and returns the one that answers."""

    def __init__(self) -> None:
        self._answer: Any = None

    def enter(self, folder: str, paths: list[str]) -> None:
        """Go where the trainer is, so that on a shared disk relative paths and imports mean the same."""
        with suppress(OSError):
            os.chdir(folder)
        sys.path += [path for path in paths if path not in sys.path]

    def set_up(self, number: int, function: Message) -> Failure | None:
        """Get ready to answer."""
        try:
            import torch  # Its generator is seeded for user code.

            torch.set_num_threads(1)
            self._answer = function.opened()(number, None)
        except Exception as error:
            remedy = " Every node needs the trainer's packages and modules." * isinstance(error, ImportError)
            return Failure(f"could not start: {cause_of(error).rstrip('.')}.{remedy}", RemoteTraceback.of(error))
        return None

    def answer(self, request: Message, *more: Any) -> Message | Failure:
        """The answer to a request."""
        try:
            result = self._answer(request.opened(), *more)
        except Exception as error:
            return Failure(f"failed: {cause_of(error)}", RemoteTraceback.of(error))
        try:
            return Message.of(result)
        except Exception as error:
            return Failure(f"cannot send a result back: {cause_of(error)}")
