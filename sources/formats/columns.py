"""Turn a record batch into dicts of columns."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from shardline.sources.extras import require


def column_batches(batch: Any, starts: Sequence[int], rows: int) -> list[dict[str, Any]]:
    """For each of `starts`, a dict of the next `rows` rows of each column."""
    types = require("pyarrow", "parquet").types
    results: list[dict[str, Any]] = [{} for _ in starts]
    cuts = [slice(start, start + rows) for start in starts]
    for name, column in zip(batch.schema.names, batch.columns):
        # One conversion, then views, since a call into pyarrow costs more than a small batch does.
        if (whole := _numeric(column, types)) is not None:
            for result, cut in zip(results, cuts):
                result[name] = whole[cut]
            continue
        for result, start in zip(results, starts):
            part = column.slice(start, rows)
            values = _numeric(part, types) if _is_numeric(column.type, types) else None
            result[name] = part.to_pylist() if values is None else values
    return results


def _is_numeric(kind: Any, types: Any) -> bool:
    while types.is_fixed_size_list(kind) or types.is_list(kind) or types.is_large_list(kind):
        kind = kind.value_type
    return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind))


def _numeric(column: Any, types: Any) -> Any:
    """Numbers as an array, and lists of them as a list of arrays; None if there is a null or another type."""
    kind = column.type
    if column.null_count:
        return None
    if (dtype := _dtypes().get(kind.id)) is not None:
        return _writable(column, dtype)
    if not _is_numeric(kind, types):
        return None
    if types.is_boolean(kind):
        return np.require(column.to_numpy(zero_copy_only=False), requirements="W")
    values = _numeric(column.flatten(), types)
    if values is None:
        return None
    if not types.is_fixed_size_list(kind):
        edges = column.offsets.to_numpy()
        return [values[start:stop] for start, stop in itertools.pairwise((edges - edges[0]).tolist())]
    if isinstance(values, np.ndarray):
        return values.reshape(len(column), kind.list_size, *values.shape[1:])
    return [values[row * kind.list_size : (row + 1) * kind.list_size] for row in range(len(column))]


@cache
def _dtypes() -> dict[int, np.dtype[Any]]:
    """NumPy's type for the id of each of Arrow's that is laid out alike."""
    dtypes = map(np.dtype, ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"])
    return {require("pyarrow", "parquet").from_numpy_dtype(dtype).id: dtype for dtype in dtypes}


def _writable(column: Any, dtype: np.dtype[Any]) -> Any:
    """pyarrow's views are read-only, which torch warns of, though nothing else holds their memory."""
    if not len(column):
        return np.empty(0, dtype)
    array = np.frombuffer(column.buffers()[1], dtype, len(column), column.offset * dtype.itemsize)
    return array if array.flags.writeable else array.copy()
