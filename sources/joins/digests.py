"""A fingerprint of an array's values, whatever its layout and the width of its type. States rest on it."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardline.sources.extras import require


def digest_of(array: Any) -> int:
    """64 bits for an array of a type that `plain_type` gives. Numbers that are equal count as the same."""
    state = hashlib.sha256()
    for piece in _pieces(array):
        state.update(memoryview(piece).nbytes.to_bytes(8, "little"))
        state.update(piece)
    return int.from_bytes(state.digest()[:8], "little")


def _pieces(array: Any) -> Iterator[Any]:
    pyarrow = require("pyarrow", "parquet")
    types, kind = pyarrow.types, array.type
    yield b"%d %d" % (len(array), array.null_count)
    if array.null_count == len(array):
        return
    if array.null_count:
        yield np.packbits(array.is_valid().to_numpy(zero_copy_only=False))
        array = array.drop_null()
    if types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind):
        yield from _numbers(array.to_numpy(zero_copy_only=False))
    elif types.is_large_string(kind) or types.is_large_binary(kind):
        _, offsets, data = array.buffers()
        edges = np.frombuffer(offsets, np.int64, len(array) + 1, 8 * array.offset)
        yield from (str(kind).encode(), np.diff(edges), memoryview(data or b"")[edges[0] : edges[-1]])
    elif types.is_large_list(kind) or types.is_fixed_size_list(kind):
        yield from (b"list", array.value_lengths().to_numpy().astype(np.int64))
        yield from _pieces(array.flatten())
    elif types.is_struct(kind):
        for name, child in sorted(zip((field.name for field in kind), array.flatten()), key=lambda pair: pair[0]):
            if child.null_count < len(child):  # else only rows without a sample have this field
                yield name.encode()
                yield from _pieces(child)
    elif isinstance(kind, pyarrow.BaseExtensionType):
        yield from _pieces(array.storage)
    elif types.is_timestamp(kind) or types.is_duration(kind) or types.is_date(kind):
        moments = array.to_numpy(zero_copy_only=False)
        seconds = moments.astype(moments.dtype.char + "8[s]")
        yield from (seconds.view(np.int64), (moments - seconds).astype("m8[ns]").view(np.int64))
    else:
        yield repr(array.to_pylist()).encode()


def _numbers(values: Any) -> Iterator[Any]:
    if values.dtype.kind == "f":
        values = values.astype(np.float64, copy=False)
        if not ((values == np.trunc(values)).all() and np.abs(values).max() < 2.0**63):
            yield from (b"float", np.where(np.isnan(values), np.nan, values))
            return
    yield from (b"bool" if values.dtype.kind == "b" else b"int", values.astype(np.int64))
