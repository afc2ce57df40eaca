"""What can be told of any value by a quick look: roughly its size, and a fingerprint."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any
from zlib import crc32

import numpy as np

from shardline.sources.hashing import Seeds

_DEEPEST, _WIDEST, _SAMPLED, _ENDS = 5, 32, 4, 64
_OBJECT_BYTES = 64


def size_of(value: Any, depth: int = _DEEPEST) -> int:
    """About how many bytes `value` holds. A long list is judged by a few of its elements."""
    kind = type(value)
    if kind is bytes or kind is str or kind is bytearray:
        return len(value) + _OBJECT_BYTES
    if kind is int or kind is float or not depth:
        return _OBJECT_BYTES
    if isinstance(value, (list, tuple, dict)):
        if isinstance(value, dict) or len(value) <= _SAMPLED or (kind is not list and len(value) <= _WIDEST):
            some = list(islice(value.values() if isinstance(value, dict) else value, _WIDEST))
        else:
            some = [*value[: -1 : len(value) // (_SAMPLED - 1)], value[-1]]
        return _OBJECT_BYTES + sum([size_of(each, depth - 1) for each in some]) * len(value) // max(len(some), 1)
    try:
        if hasattr(kind, "nbytes"):
            return int(value.nbytes)
        return 4 * int(value.width * value.height) if hasattr(kind, "getpixel") else size_of(vars(value), depth - 1)
    except Exception:  # It has no attributes, or is a sparse tensor or the like.
        return _OBJECT_BYTES


def fingerprints(values: Sequence[Any], by_key: bool = True) -> Seeds:
    """A number for each value, by which a resume tells whether user code still gives what it gave.

    With `by_key`, a sample's `__key__` is enough. Otherwise its first whole numbers, strings and bytes count.
    Pixels and floats count only where there is nothing else, since an augmentation may change at a resume.
    """
    return np.fromiter((_fingerprint(value, by_key) for value in values), np.uint64, len(values))


def _fingerprint(value: Any, by_key: bool) -> int:
    if by_key and isinstance(value, dict) and "__key__" in value:
        value = value["__key__"]
    exact, inexact = list[bytes](), list[Any]()
    for leaf in islice(_leaves(value, _DEEPEST), _WIDEST):
        if isinstance(leaf, str):
            exact.append(f"{len(leaf)} {leaf[:_ENDS]}{leaf[-_ENDS:]}".encode("utf-8", "surrogatepass"))
        elif isinstance(leaf, bytes):
            exact.append(b"%d %b%b" % (len(leaf), leaf[:_ENDS], leaf[-_ENDS:]))
        elif isinstance(leaf, (int, np.integer)):
            exact.append(b"%x" % int(leaf))
        elif getattr(type(leaf), "ndim", None) and leaf.ndim <= 1 and "int" in str(getattr(leaf, "dtype", "")):
            exact.append(_some_elements(leaf))
        else:
            inexact.append(leaf)
    return crc32(b"|".join(exact or map(_some_elements, inexact)))


def _leaves(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, Mapping):
        # Where a sample was read from may change, and so may the order of its fields.
        value = [value[name] for name in sorted(islice(value, _WIDEST * 8), key=str) if name != "__url__"]
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if not isinstance(value, (list, tuple)):
        yield value
    elif depth:
        yield from [len(value)] * (len(value) > _WIDEST)
        for each in value:
            yield from _leaves(each, depth - 1)


def _some_elements(leaf: Any) -> bytes:
    """The size and some elements of a float, an array or a tensor. Nothing can be said of any other object."""
    try:
        flat = np.array([leaf]) if isinstance(leaf, float) else leaf.reshape(-1)
        some = flat[:: len(flat) // _WIDEST + 1].tolist()
        return repr((len(flat), [each for each in some if isinstance(each, (int, float, complex, str))])).encode()
    except Exception:
        return b""
