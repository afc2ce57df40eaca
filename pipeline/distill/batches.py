"""Finding the keys in a batch of any shape, and keeping some of its samples."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from shardline.sources.errors import UsageError
from shardline.stages.distill.tags import Key


def keys_in(batch: Any) -> Sequence[Key]:
    """The column of keys that `record` added."""
    for column in batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, (tuple, list)) else ():
        if isinstance(column, (tuple, list)) and column and all(isinstance(key, Key) for key in column):
            return column
    raise UsageError(
        "The writer needs batches that are dicts or tuples with a list of the keys that record() added, unchanged. "
        'Add .batched(n), and keep "__key__" in to_tuple and in your own collate.'
    )


def narrowed(batch: Any, rows: list[int], size: int) -> Any:
    """The batch of `size` samples with only those at `rows`."""
    if isinstance(batch, Mapping):
        return {name: _column(column, rows, size) for name, column in batch.items()}
    columns = [_column(column, rows, size) for column in batch]
    return type(batch)(*columns) if hasattr(batch, "_fields") else type(batch)(columns)


def _column(column: Any, rows: list[int], size: int) -> Any:
    if getattr(column, "ndim", 0):
        return column[rows] if len(column) == size else column
    if isinstance(column, Mapping):
        return narrowed(column, rows, size)
    if not isinstance(column, (tuple, list)):
        return column
    # Our collate nests columns in tuples, and torch's in lists, which are also what samples are listed in.
    nests = len(column) != size or (isinstance(column, tuple) and not isinstance(column[0], str))
    return narrowed(column, rows, size) if nests else type(column)(column[row] for row in rows)
