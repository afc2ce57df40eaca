"""A catalog's columns as the arrays that users' functions get, about a million rows at a time."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline.sources.catalog import Catalog
from shardline.sources.errors import ShardlineError, UsageError, cause_of
from shardline.sources.hashing import Numbers
from shardline.stages.base.arguments import brief

Column = str | Callable[[Mapping[str, NDArray[Any]]], Any]
"""A column's name, or a function from the columns to an array."""

_ROWS_AT_ONCE = 1 << 20
_PROBED = 2048


def check_column(what: str, column: Any) -> None:
    """Raise `UsageError` unless this is a `Column`."""
    if not (isinstance(column, str) or callable(column)):
        raise UsageError(f"{what} takes a column's name or a function of the columns, not {brief(column)}.")


def chunks_of(catalog: Catalog) -> Iterator[range]:
    """The parts, in ranges whose columns are small enough to hold."""
    start, bounds = 0, catalog.bounds
    while start < len(catalog.names):
        stop = max(int(np.searchsorted(bounds, bounds[start] + _ROWS_AT_ONCE, "right")) - 1, start + 1)
        yield range(start, stop)
        start = stop


class Columns(Mapping[str, NDArray[Any]]):
    """The samples of some `parts` that are `kept`. A column is fetched when it is first asked for."""

    def __init__(self, catalog: Catalog, parts: range, kept: NDArray[np.bool_]) -> None:
        self._catalog, self._parts, self._kept = catalog, parts, kept
        self._fetched: dict[str, NDArray[Any]] = {}
        self._shown: Numbers | None = None  # The rows that a function gets, if not all.
        self.rows = int(np.count_nonzero(kept))

    def __iter__(self) -> Iterator[str]:
        return iter(self._catalog.column_names())

    def __len__(self) -> int:
        return len(self._catalog.column_names())

    def __contains__(self, name: object) -> bool:
        return name in self._catalog.column_names()

    def __getitem__(self, name: str) -> NDArray[Any]:
        if name not in self._fetched:
            if name not in self:
                nearest = difflib.get_close_matches(str(name), list(self), 1)
                hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
                hint = (
                    " A condition is a function, not text; a config takes it from allow=."
                    if set(str(name)) & set("<>=")
                    else hint
                )
                raise UsageError(
                    f"There is no column {name!r}.{hint} The columns "
                    f"are {list(self)[:50]}: those of sl.parquet, and those that .join(columns=) has added."
                )
            column = self._catalog.column(name, self._parts)
            column = column if self.rows == len(self._kept) else column.filter(self._kept)
            array = np.full(self.rows, np.nan) if str(column.type) == "null" else _as_array(column)
            array.flags.writeable = False  # The next function gets the same array.
            self._fetched[name] = array
        return self._fetched[name] if self._shown is None else self._fetched[name][self._shown]

    def evaluate(self, column: Column, what: str) -> list[NDArray[Any]]:
        """One value for each row. A function that gives a tuple of arrays, or a matrix, has several."""
        values = self._values(column, what)
        for rows in _probes(values[0]) if callable(column) else ():
            self._shown = rows
            try:
                with np.errstate(all="ignore"):
                    again, expected = self._values(column, what), [each[rows] for each in values]
            finally:
                self._shown = None
            if len(again) != len(values) or not all(map(_same, again, expected)):
                raise UsageError(
                    f"{what} gives a row another value when it has other rows beside it. It gets the table in pieces, "
                    "so it must use no mean, quantile, other row or random number. Work out a threshold first, from "
                    "pipeline.column(name), or write the result into the table."
                )
        return values

    def evaluate_one(self, column: Column, what: str) -> NDArray[Any]:
        """`evaluate`, where several values for a row make no sense."""
        first, *more = self.evaluate(column, what)
        if more:
            raise UsageError(f"{what} must give one value for each row, not {1 + len(more)}.")
        return first

    def _values(self, column: Column, what: str) -> list[NDArray[Any]]:
        rows = self.rows if self._shown is None else len(self._shown)
        try:
            given = self[column] if isinstance(column, str) else column(self)
        except (TypeError, ValueError, AttributeError) as error:
            if isinstance(error, ShardlineError):
                raise
            raise UsageError(
                f"{what} failed on the columns {list(self._fetched)}: {cause_of(error).rstrip('.')}. They are NumPy "
                "arrays, so use &, |, ~ and np.isin. Text comes as objects, which .astype(str) turns into strings. A "
                'column that is no number has None where a value is missing: test it as columns["ok"] == True.'
            ) from error
        arrays = [np.asarray(each) for each in (given if isinstance(given, tuple) else [given])]
        if len(arrays) == 1 and arrays[0].ndim == 2:
            arrays = list(arrays[0].T)
        if not arrays or any(array.shape != (rows,) for array in arrays):
            raise UsageError(
                f"{what} got columns of {rows:,} rows, and must give an array with a value for each, not "
                f"{brief(given)}. Combine conditions with & and |."
            )
        return arrays

    def sample(self, row: int) -> str:
        """Names the sample in a row, for a message."""
        bounds = self._catalog.bounds
        number = bounds[self._parts.start] + np.flatnonzero(self._kept)[row]
        part = int(np.searchsorted(bounds, number, "right")) - 1
        return f"key {self._catalog.keys(part, np.array([number - bounds[part]]))[0]!r} of {self._catalog.names[part]}"


def _as_array(column: Any) -> NDArray[Any]:
    """A number that is missing becomes NaN, and anything else None."""
    decoded = column.cast(column.type.value_type) if hasattr(column.type, "index_type") else column
    array: NDArray[Any] = decoded.to_numpy()
    if decoded.null_count and "int64" in str(decoded.type) and array.dtype.kind == "f" and (abs(array) >= 2**53).any():
        return np.array(decoded.to_pylist(), object)  # Floats would take neighbouring ids for equal.
    return array


def _probes(values: NDArray[Any]) -> list[Numbers]:
    """Rows on which a function must give the same again: some that agree and some others, each twice and backwards."""
    alike = np.arange(len(values)) % 2 == 0 if values.dtype.kind == "O" else values == values[0]
    chosen = (np.flatnonzero(side)[:_PROBED] for side in (alike, ~alike))
    return [np.tile(rows, 2)[::-1] for rows in chosen if len(rows)]


def _same(one: NDArray[Any], other: NDArray[Any]) -> bool:
    if one.dtype.kind == other.dtype.kind == "f":  # A matrix product may round by a row's position.
        return bool(
            np.allclose(one, other, rtol=1e-3, atol=1e-6 * np.nan_to_num(abs(other), posinf=0).max(), equal_nan=True)
        )
    return np.array_equal(one, other) or repr(one.tolist()) == repr(other.tolist())


def numbers_in(columns: Columns, column: Column, what: str) -> NDArray[np.float64]:
    """A finite number from 0 up for each row, or a `UsageError` that names a sample without one."""
    values = columns.evaluate_one(column, what)
    if values.dtype.kind not in "biuf":
        raise UsageError(f"{what} must be numbers, but {columns.sample(0)} has {brief(values[0])}.")
    if len(bad := np.flatnonzero(~np.isfinite(values) | (values < 0))):
        raise UsageError(
            f"{what} is {values[bad[0]]} for {columns.sample(bad[0])}, and must be a number from 0 up. Leave such "
            "samples out with .where()."
        )
    return values.astype(np.float64)


def by_value(key: Any) -> Any:
    """A key that equals its like. A tensor hashes by identity, which would give each sample its own batch."""
    key = key.tolist() if hasattr(key, "tolist") else key
    return tuple(map(by_value, key)) if type(key) in (list, tuple) else key


def codes_in(columns: Columns, column: Column, what: str, known: dict[Any, int]) -> NDArray[np.int32]:
    """For each row the number of its value in `known`, which gains the values that are new."""
    arrays = columns.evaluate(column, what)
    _, firsts, codes = np.unique(_combined(arrays), return_index=True, return_inverse=True)
    numbers = []
    for row in firsts.tolist():
        values = [array[row] if array.dtype.kind in "mM" else by_value(array[row]) for array in arrays]
        if any(value is None or value != value for value in values):
            raise UsageError(f"{what} has no value for {columns.sample(row)}. Leave such samples out with .where().")
        numbers.append(known.setdefault(values[0] if len(values) == 1 else tuple(values), len(known)))
    return np.array(numbers, np.int32)[codes]


def _combined(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """One number for each row, the same for rows that are equal."""
    combined = np.zeros(len(arrays[0]), np.int64)
    for array in arrays:
        if array.dtype.kind == "O":
            seen: dict[Any, int] = {}
            keys = (value if type(value) is str else by_value(value) for value in array)
            array = np.fromiter((seen.setdefault(key, len(seen)) for key in keys), np.int64, len(array))
        if len(arrays) == 1:
            return array
        distinct, codes = np.unique(array, return_inverse=True)
        combined = np.unique(combined * len(distinct) + codes, return_inverse=True)[1]
    return combined
