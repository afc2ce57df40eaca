"""Ids, by which rows and samples are compared: Arrow arrays of bytes, null where there is none."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from shardline.sources.errors import UsageError
from shardline.sources.extras import require


def ids_of_values(values: Sequence[Any], what: str) -> Any:
    """Ids from Python values. `what` names them in a message."""
    pyarrow = require("pyarrow", "parquet")
    try:
        return pyarrow.array(values, pyarrow.large_binary())
    except (pyarrow.ArrowException, UnicodeError):
        return pyarrow.array([_id(value, what) for value in values], pyarrow.large_binary())


def _id(value: Any, what: str) -> bytes | None:
    if value is None or isinstance(value, bytes):
        return value
    if isinstance(value, str):
        try:
            return value.encode("utf-8", "surrogateescape")
        except UnicodeError:
            return value.encode("utf-8", "surrogatepass")
    if type(value) is int or (isinstance(value, float) and value.is_integer() and abs(value) < 2**53):
        return b"%d" % value
    if value != value:  # pandas stores whole numbers as floats, and a gap among them as NaN
        return None
    raise UsageError(f"{what} holds {value!r:.60}, but samples are matched by text or by whole numbers. Name another.")


def ids_of_column(column: Any, what: str) -> Any:
    """Ids from a `ChunkedArray`."""
    pyarrow = require("pyarrow", "parquet")
    if pyarrow.types.is_integer(column.type):
        column = column.cast(pyarrow.large_string())
    if column.type in (pyarrow.large_string(), pyarrow.large_binary()):
        return column.cast(pyarrow.large_binary()).combine_chunks()
    return ids_of_values(column.to_pylist(), what)


def concatenated(arrays: Sequence[Any]) -> Any:
    """Several arrays of ids as one."""
    pyarrow = require("pyarrow", "parquet")
    return arrays[0] if len(arrays) == 1 else pyarrow.chunked_array(arrays, pyarrow.large_binary()).combine_chunks()


def shown(ids: Any, at: int = 0) -> str:
    """One id for a message: the first from `at` on that is not null."""
    rest = ids.slice(at) if at < len(ids) and ids[at].is_valid else ids.slice(at).drop_null()
    return repr(rest[0].as_py().decode("utf-8", "replace")[:200]) if len(rest) else ""
