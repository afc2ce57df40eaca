"""What a CSV cell stands for: text, a number or a truth value."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

GROUPED = re.compile(r"[-+]?[1-9][0-9]{0,2}[,.][0-9]{3}")  # 1,234: a thousand and more, or one and a bit
BOOLEANS = {"true": True, "false": False}
ABSENT = {"na", "n/a", "#n/a", "null", "none", "\\n"}  # as R, Excel and databases write a missing number
TYPES = {kind.__name__: kind for kind in (str, int, float, bool)}

_FORMATTED = re.compile(r"[-+\u2212('$€£\s]*[0-9][0-9.,'\u2019\s]*[-%)$€£\s]*")
_TRUTHS = BOOLEANS | {"1": True, "0": False, "yes": True, "no": False}
_THOUSANDS = {
    mark: re.compile(
        rf"[-+]?[1-9][0-9]{{0,2}}([{other}'\u2019 \xa0\u202f])[0-9]{{3}}(?:\1[0-9]{{3}})*(?:[{mark}][0-9]*)?"
    )
    for mark, other in (".,", ",.")
}


def is_number(cell: str) -> bool:
    """Whether a cell is surely no column's name."""
    return bool(_FORMATTED.fullmatch(cell))


def converted(cells: list[str], kind: Callable[[str], Any], separator: str, decimal: str | None) -> list[Any]:
    """Cells as values of `kind`, or None where there is none. It raises what `kind` does, mostly `ValueError`."""
    if kind is str:
        return cells
    if kind not in (int, float, bool):
        return [kind(cell) if cell.strip() else None for cell in cells]
    text = "".join(cells)
    point_is_decimal = decimal == "." or (decimal is None and separator != ";")
    if kind is not bool and "_" not in text and (point_is_decimal or "." not in text):
        try:
            return list(map(kind, cells))
        except ValueError:
            pass
    return [_value(cell.strip().lower(), kind, separator, decimal) for cell in cells]


def _value(cell: str, kind: Any, separator: str, decimal: str | None) -> Any:
    if not cell or cell in ABSENT:
        return None
    if kind is bool:
        if cell not in _TRUTHS:
            raise ValueError("write true or false")
        return _TRUTHS[cell]
    if decimal is None:
        # Spreadsheets separate by semicolons where the comma is the decimal mark.
        if GROUPED.fullmatch(cell) and ("," in cell) != (separator == ";"):
            raise ValueError("its mark may be for decimals or for thousands; pass decimal='.' or decimal=','")
        decimal = "," if cell.count(",") == 1 and cell.rfind(",") > cell.rfind(".") else "."
        if decimal == "," and separator != ";":  # Its neighbours' "1.234" would be read with a decimal point.
            raise ValueError("if its comma is the decimal mark, pass decimal=','")
    if grouped := _THOUSANDS[decimal].fullmatch(cell):
        cell = cell.replace(grouped[1], "")
    if "_" in cell or ("," if decimal == "." else ".") in cell:
        raise ValueError(f"the decimal mark is {decimal!r}")
    cell = cell.replace(",", ".").replace("\u2212", "-")
    return int(re.sub(r"(?<=[0-9])\.0+$", "", cell)) if kind is int else float(cell)  # pandas writes 3 as 3.0
