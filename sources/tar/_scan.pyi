from collections.abc import Callable
from typing import Any, TypeAlias

# Key, field, content (None if not wanted), offset of the first header, offset of the content, size.
_Member: TypeAlias = tuple[str, str, Any, int, int, int]

MORE: int  # the span is done
SHORT: int  # the headers at the position need the bytes up to the offset `detail`
ZEROS: int  # a block of zeros is at the position
BAD: int  # no valid header is at the offset `detail`
OVERSIZE: int  # `detail` is the offset and size of an extension header over the limit
SPECIAL: int  # `detail` has the fields of an `Entry`: rare, larger than `big`, or not all there

def walk(
    source: int | memoryview,
    position: int,
    end: int,
    span: int,
    big: int,
    header_limit: int,
    keep: bool,
    wanted: frozenset[str] | None,
    rule: Callable[[str], tuple[str, str] | None] | None,
    path: bytes,
    /,
) -> tuple[tuple[list[_Member], int, int, int, Any], tuple[int, int]]:
    """Read the ordinary members that start in `span` bytes from `position` and lie before `end`.

    `source` is a file descriptor, or the bytes from `position` on. `path`, unless empty, is the name of
    members that have no extension header. Returns the members, the position after them, the bytes
    of content loaded, the reason for stopping, and its detail; and a file's size and time of change.
    """

def group(
    members: list[_Member], url: str, end: int | None, /
) -> tuple[list[Any], list[str], list[int], list[tuple[str, ...]], int]:
    """Make samples of neighbours with one key. The last is left open, unless `end` gives its cursor.

    Returns the samples, their keys, cursors and shapes (all their fields, wanted or not), and the
    number of members used.
    """

def split_name(name: str, /) -> tuple[str, str] | None: ...
def find_header(data: bytes, aligned: int, /) -> int:
    """The index of the first header, or -1. One without magic counts only at `aligned`, modulo 512."""

def number(field: bytes, /) -> int:
    """A numeric header field, or -1."""

def records(pax: bytes, /) -> list[tuple[bytes, bytes]]:
    """The keys and values of a PAX header. Raises `ValueError`."""
