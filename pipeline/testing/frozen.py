"""Any item as a value that can be hashed, compared bit for bit, and shown."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Hashable, Mapping
from typing import Any

import cloudpickle
import numpy as np
import torch

_SHOWN_WHOLE = 16


def freeze(value: Any) -> Hashable:
    """Equal for equal values. A single number is the same in a tensor and out of it, as batching moves it there."""
    if value is None or isinstance(value, (str, bytes, int)):
        return value
    if isinstance(value, float):
        return value if value == value else "nan"
    if isinstance(value, Mapping):
        return tuple(sorted(((name, freeze(item)) for name, item in value.items()), key=lambda pair: str(pair[0])))
    if isinstance(value, (list, tuple)):
        return tuple(map(freeze, value))
    if isinstance(value, (set, frozenset)):
        return frozenset(map(freeze, value))
    if isinstance(value, (torch.Tensor, np.ndarray, np.generic)):
        return _array(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return (type(value).__name__, *(freeze(getattr(value, field.name)) for field in dataclasses.fields(value)))
    if hasattr(value, "__array_interface__"):
        return _array(np.asarray(value))
    return (type(value).__name__, _digest(cloudpickle.dumps(value)))


def _array(value: Any) -> Hashable:
    kind, shape = str(value.dtype).removeprefix("torch."), tuple(value.shape)
    if not shape:
        return freeze(value.item())
    if np.prod(shape) <= _SHOWN_WHOLE or kind == "object":
        return (kind, shape, freeze(value.tolist()))
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().contiguous().view(torch.uint8).numpy()
    return (kind, shape, _digest(value.tobytes()))


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=12).hexdigest()


def show(value: Any) -> str:
    """A value, cut short for a message."""
    text = repr(value)
    return text if len(text) <= 200 else text[:197] + "..."
