"""Turn JSON values and CSV cells into typed Arrow columns."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

from shardline.sources.errors import DataError, ShardlineWarning
from shardline.sources.extras import require
from shardline.sources.formats.delimited_cells import ABSENT, BOOLEANS, GROUPED
from shardline.sources.formats.delimited_cells import is_number as is_number

Where = Callable[[int], str]  # names a row's file and place, from its number

_KINDS = {bool: "true or false", int: "a number", float: "a number", str: "text", list: "a list", dict: "an object"}
_REMEDY = "Give it one type, or leave it out with columns=."

_INTEGER = re.compile(r"[-+]?(?:0|[1-9][0-9]*)")
_FLOAT = re.compile(r"(?i)[-+]?(?:(?:(?:0|[1-9][0-9]*)(?:\.[0-9]*)?|\.[0-9]+)(?:e[-+]?[0-9]+)?|nan|inf(?:inity)?)")


def json_column(values: Sequence[Any], column: str, where: Where) -> Any:
    """JSON values as an array. pyarrow's own inference would turn some mixtures into other values."""
    pyarrow = require("pyarrow", "parquet")
    try:
        return pyarrow.array(values, _json_type(values))
    except (pyarrow.ArrowException, ValueError, OverflowError, RecursionError) as error:
        cause = error
    good, bad = 0, len(values)
    while bad - good > 1:  # Find the first row that does not fit those before it.
        middle = (good + bad) // 2
        try:
            pyarrow.array(values[:middle], _json_type(values[:middle]))
            good = middle
        except (pyarrow.ArrowException, ValueError, OverflowError, RecursionError) as error:
            bad, cause = middle, error
    if isinstance(cause, UnicodeError):
        raise DataError(f"{where(good)}: the column {column!r} holds half of a surrogate pair. Repair or remove it.")
    raise DataError(f"{where(good)}: {values[good]!r:.60} does not fit the column {column!r}: {cause}. {_REMEDY}")


def _json_type(values: Sequence[Any]) -> Any:
    pyarrow = require("pyarrow", "parquet")
    types = set(map(type, values)) - {type(None)}
    if len(kinds := sorted({_KINDS[kind] for kind in types})) > 1:
        raise ValueError(f"it mixes {kinds[0]} with {kinds[1]}")
    if list in types:
        return pyarrow.large_list(_json_type(list(chain.from_iterable(filter(None, values)))))
    if dict in types:
        objects = list(filter(None, values))
        names = dict.fromkeys(chain.from_iterable(objects))
        return pyarrow.struct([(name, _json_type([each.get(name) for each in objects])) for name in names])
    if types == {int}:
        return pyarrow.uint64() if max(filter(None, values), default=0) >= 2**63 else pyarrow.int64()
    scalars = {float: pyarrow.float64(), str: pyarrow.large_string(), bool: pyarrow.bool_()}
    return next((arrow for kind, arrow in scalars.items() if kind in types), pyarrow.null())


def csv_column(cells: Sequence[str | None], separator: str, column: str, where: Where) -> Any:
    """Cells as booleans, integers or floats if all of them are, and else as text. None stands for an empty one."""
    pyarrow = require("pyarrow", "parquet")
    distinct = [cell for cell in dict.fromkeys(cells) if cell]
    if not distinct:
        return pyarrow.nulls(len(cells))
    filled = [cell for cell in distinct if cell.lower() not in ABSENT]
    if values := _typed(filled, separator):
        return pyarrow.array(list(map(dict(zip(filled, values)).get, cells)))  # type: ignore[arg-type]
    numeric = [cell for cell in filled if is_number(cell)]
    if 2 * len(numeric) > len(filled) and not any(re.match("0[0-9]|[0-9]{19}", cell) for cell in numeric):
        odd = next((cell for cell in filled if not _FLOAT.fullmatch(cell)), filled[0])
        warnings.warn(
            f"{where(cells.index(odd))}: the column {column!r} is read as text, because {odd[:60]!r} is not plainly a "
            "number. If it holds numbers, write them like 1234.5, and leave a cell empty where there is none.",
            ShardlineWarning,
            stacklevel=2,
        )
    return pyarrow.array(cells, pyarrow.large_string())


def _typed(cells: list[str], separator: str) -> list[Any] | None:
    if all(cell.lower() in BOOLEANS for cell in cells):
        return [BOOLEANS[cell.lower()] for cell in cells]
    if all(map(_INTEGER.fullmatch, cells)):  # Longer ones are ids, which a float would round.
        return list(map(int, cells)) if all(len(cell) < 21 and abs(int(cell)) < 2**63 for cell in cells) else None
    if separator != "," and (commas := [cell for cell in cells if "," in cell]):
        if any("." in cell for cell in cells) or (separator != ";" and all(map(GROUPED.fullmatch, commas))):
            return None
        cells = [cell.replace(",", ".") for cell in cells]
    return list(map(float, cells)) if all(map(_FLOAT.fullmatch, cells)) else None
