"""Messages between a process and its workers: pickles on a socket.

Large buffers go from the sender's memory to the receiver's through the socket alone. No shared memory is
involved, so a small /dev/shm does not matter and a killed process leaves nothing behind.
"""

from __future__ import annotations

import pickle
import socket
import sys
import traceback
from contextlib import suppress
from types import CodeType
from typing import Any, NamedTuple

import cloudpickle

from shardline.sources.errors import ShardlineError, cause_of, is_fatal


class RemoteTraceback(Exception):
    """The traceback of an exception in a worker process, as text."""

    @staticmethod
    def of(error: BaseException) -> RemoteTraceback:
        """That of `error`."""
        return RemoteTraceback("in a worker process:\n" + "".join(traceback.format_exception(error)))


class _Pieces(list[Any]):
    write = list.append


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle, with the file names that tracebacks need and a quicker way for tensors."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is CodeType:
            return _code, (self.dispatch_table[CodeType](value)[1], value.co_filename)
        torch = sys.modules.get("torch")
        if torch and type(value) is torch.Tensor and value.device.type == "cpu" and value.layout == torch.strided:
            # Torch's own pickle copies twice, and sends all the storage of which a tensor is a view.
            axes = sorted(range(value.dim()), key=lambda axis: -value.stride(axis))
            try:
                array = value.permute(axes).contiguous().numpy()
            except (TypeError, RuntimeError):
                return value.clone().__reduce_ex__(5)
            return _tensor, (array, [axes.index(axis) for axis in range(len(axes))])
        return super().reducer_override(value)


def _code(arguments: tuple[Any, ...], filename: str) -> CodeType:
    return CodeType(*arguments).replace(co_filename=filename)


def _tensor(array: Any, axes: list[int]) -> Any:
    import torch

    return torch.from_numpy(array).permute(axes)


def pack(message: Any) -> list[Any]:
    """The pickle of `message`, in pieces that refer to its large buffers and do not copy them."""
    pieces = _Pieces()
    Pickler(pieces, protocol=5).dump(message)
    return pieces


class _ClassesByName(Pickler):
    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented and value.__module__ != "builtins":
            raise pickle.PicklingError(f"{value!r} cannot be copied within its own process")
        return reduced


def private_copy(value: Any) -> Any:
    """What a worker would get of `value`. It raises for a class of a script's own, which loading would overwrite."""
    pieces = _Pieces()
    _ClassesByName(pieces, protocol=5).dump(value)
    return pickle.loads(b"".join(pieces))


class Portable(NamedTuple):
    """An exception in a form that survives pickling: the original if it can, and its traceback."""

    error: BaseException
    traceback: RemoteTraceback

    @staticmethod
    def of(error: BaseException) -> Portable:
        """The portable form of `error`."""
        # Many exception classes cannot be rebuilt from their arguments.
        with suppress(Exception):
            if cause_of(pickle.loads(b"".join(pack(error)))) == cause_of(error):
                return Portable(error, RemoteTraceback.of(error))
        return Portable(
            (ShardlineError if is_fatal(error) else RuntimeError)(cause_of(error)), RemoteTraceback.of(error)
        )

    def rebuilt(self) -> BaseException:
        """One exception again."""
        self.error.__cause__ = self.traceback
        return self.error


class Connection:
    """One end of a connection."""

    def __init__(self, end: socket.socket) -> None:
        for option in (socket.SO_SNDBUF, socket.SO_RCVBUF):
            end.setsockopt(socket.SOL_SOCKET, option, 1 << 20)
        self.socket = end
        self._incoming = end.makefile("rb", buffering=1 << 16)

    def send(self, pieces: list[Any]) -> None:
        """Send what `pack` gave."""
        views = [piece.raw() if isinstance(piece, pickle.PickleBuffer) else memoryview(piece) for piece in pieces]
        done = 0
        while done < len(views):
            sent = self.socket.sendmsg(views[done : done + 512])
            while done < len(views) and sent >= len(views[done]):
                sent, done = sent - len(views[done]), done + 1
            if sent:
                views[done] = views[done][sent:]

    def receive(self) -> Any:
        """The next message. Raises `EOFError` or `OSError` if the other end is gone."""
        try:
            return pickle.load(self._incoming)
        except pickle.UnpicklingError as error:
            if "truncated" in str(error):
                raise EOFError from error
            raise

    def close(self) -> None:
        """Close this end."""
        self._incoming.close()
        self.socket.close()
