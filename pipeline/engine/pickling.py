"""Pickles stages by cloudpickle, so that lambdas work, inside whatever pickler is at work."""

from __future__ import annotations

import io
import pickle
from multiprocessing.connection import Connection
from typing import Any

import torch

from shardline.workers import wire


def dumps(value: Any) -> tuple[bytes, list[Any]]:
    """A pickle, and the objects left to the outer pickler: multiprocessing's shares those, and copies nothing."""
    outside: list[Any] = []

    class Pickler(wire.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            if not isinstance(value, (torch.Tensor, Connection)):
                return None
            outside.append(value)
            return len(outside) - 1

    file = io.BytesIO()
    Pickler(file).dump(value)
    return file.getvalue(), outside


def loads(data: bytes, outside: list[Any]) -> Any:
    """The value that `dumps` was given."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> Any:
            return outside[number]

    return Unpickler(io.BytesIO(data)).load()
