from typing import Any

def rows(
    data: bytes,
    key: int,
    separator: bytes,
    quoted: bool,
    width: int,
    places: dict[str, int],
    first: str | None,
    most: int,
    wary: bool,
    /,
) -> tuple[list[dict[str, Any]], list[int]] | None:
    """A shortcut past `split_rows` for whole lines of UTF-8: a dict for each row, and their keys and then one more.

    It stops before a row whose quote is still open. It gives None if any row needs judgment: one that is malformed or
    blank, has not `width` cells, may begin with the cell `first`, or has several lines and either more than `most`
    bytes or, if `wary`, lines that look like rows. It raises `UnicodeDecodeError` for a cell that it cannot decode.

    Args:
        key: That of the first row.
        places: For each column to keep, the number of its cell.
    """
