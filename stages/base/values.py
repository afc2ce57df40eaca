"""What can be told of any value by a quick look: roughly its size, and a fingerprint. Neither ever raises."""

from __future__ import annotations

import os
from collections import UserDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from types import MappingProxyType
from typing import Any
from zlib import crc32

import numpy as np

from shardline.sources.storage.lazy import LazyFile, mark_of

_DEEPEST, _WIDEST, _SAMPLED, _ENDS = 5, 32, 4, 64
_OBJECT_BYTES = 64


def size_of(value: Any, depth: int = _DEEPEST) -> int:
    """About how many bytes `value` holds. A long list is judged by a few of its elements."""
    kind = type(value)
    if kind is bytes or kind is str or kind is bytearray:
        return len(value) + _OBJECT_BYTES
    if kind is int or kind is float or not depth:
        return _OBJECT_BYTES
    try:
        if not isinstance(value, (list, tuple, dict)):
            if hasattr(kind, "nbytes"):
                return int(value.nbytes)
            return 4 * int(value.width * value.height) if hasattr(kind, "getpixel") else size_of(vars(value), depth - 1)
        if isinstance(value, dict) or len(value) <= (_SAMPLED if kind is list else _WIDEST):
            some = list(islice(dict.values(value) if isinstance(value, dict) else value, _WIDEST))
        else:
            some = [*value[: -1 : len(value) // (_SAMPLED - 1)], value[-1]]
        return _OBJECT_BYTES + sum([size_of(each, depth - 1) for each in some]) * len(value) // max(len(some), 1)
    except Exception:  # It has no attributes, or is a sparse tensor or the like.
        return _OBJECT_BYTES


def key_in(value: Any) -> str | None:
    """A sample's `__key__`, if it has one."""
    key = dict.get(value, "__key__") if isinstance(value, dict) else None
    return key if isinstance(key, str) else None


def fingerprints(values: Sequence[Any]) -> list[int]:
    """That of each value's key, if the keys tell the values apart, and otherwise that of its content."""
    keys = list(map(key_in, values))
    return list(map(fingerprint, keys if None not in keys and len(set(keys)) == len(keys) else values))


def fingerprint(value: Any) -> int:
    """A hash by which a resume tells whether user code still gives what it gave.

    The first whole numbers, strings and bytes count. Pixels and floats count only where there is nothing else, since
    an augmentation may change at a resume.
    """
    exact, inexact = list[bytes](), list[Any]()
    with suppress(Exception):
        for leaf in [value] if type(value) is str else islice(_leaves(value, _DEEPEST), _WIDEST):
            if isinstance(leaf, (str, bytes)):
                exact.append(ascii((len(leaf), leaf[:_ENDS], leaf[-_ENDS:])).encode())
            elif isinstance(leaf, (int, np.integer)):
                exact.append(b"%x" % int(leaf))
            elif (
                "float" in (kind := str(getattr(leaf, "dtype", "")))
                or isinstance(leaf, float)
                or ("int8" in kind and getattr(leaf, "ndim", 0) > 1)
            ):
                inexact.append(leaf)
            elif kind and kind != "object":
                exact.append(_some_elements(leaf, _WIDEST))
    return crc32(b"|".join(exact or [_some_elements(leaf, _SAMPLED) for leaf in inexact]))


def _leaves(value: Any, depth: int) -> Iterator[Any]:
    kind = type(value)
    if isinstance(value, os.PathLike):
        value = os.path.basename(value)
    elif kind is LazyFile:
        value = mark_of(value)
    elif isinstance(value, UserDict):
        value = value.data
    elif kind is MappingProxyType:
        value = dict(value)
    elif isinstance(value, Mapping) and not isinstance(value, dict) and "__key__" in value:
        value = value["__key__"]  # It may load its other fields only when asked.
    elif hasattr(kind, "__dataclass_fields__"):
        value = {name: getattr(value, name, None) for name in kind.__dataclass_fields__}
    elif not isinstance(value, (dict, list, tuple, str, bytes, int)) and not hasattr(kind, "dtype"):
        value = {name: each for name, each in getattr(value, "__dict__", {}).items() if name[:1] != "_"} or value
    if isinstance(value, dict):
        # Where a sample was read from may change, and so may the order of its fields.
        names = sorted(islice(dict.keys(value), _WIDEST * 8), key=str)
        value = [dict.get(value, name) for name in names if name != "__url__"]
    if not isinstance(value, (list, tuple)):
        yield value
    elif depth:
        yield from [len(value)] * (len(value) > _WIDEST)
        for each in value:
            yield from _leaves(each, depth - 1)


def _some_elements(leaf: Any, count: int) -> bytes:
    """The size and some elements of a float, an array or a tensor. Rounding differs from pool to pool."""
    try:
        flat = (leaf if hasattr(leaf, "reshape") else np.asarray(leaf)).reshape(-1)
        some = flat[:: len(flat) // count + 1].tolist()
    except Exception:  # A sparse tensor or the like.
        return b""
    return repr((len(flat), [f"{each:.2g}" if isinstance(each, float) else each for each in some])).encode()
