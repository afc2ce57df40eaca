from collections.abc import Container
from typing import Any, Literal

def records(
    data: bytes,
    key: int,
    most: int,
    raw: bool,
    columns: Container[str] | None,
    lists: Container[str] | Literal[True],
    scalars: Container[str],
    numpy: tuple[Any, Any, Any],
    /,
) -> tuple[list[Any], list[int], list[int]]:
    """The values of the records that `data` starts with, their edges counted from `key`, and which values are faults.

    It stops at a record that is not whole, is longer than `most`, or has a damaged length. A fault is a `ValueError`
    ("checksum", "malformed", "twice", or a name's `UnicodeDecodeError`), or a `LookupError` with the name and the
    count of a feature that must have one value. `numpy` is `np.empty`, and the types float32 and int64.
    """

def length(data: bytes, /) -> int | None:
    """The length of the payload that `data` announces, or None if it does not start with a sound header."""

def crc32c(data: bytes, by_table: bool = False, /) -> int:
    """The checksum, by the processor's instruction if it has one and `by_table` is false."""
