from shardline.sources.hashing import Numbers

def starts(data: bytes, unit: int, low: int, /) -> bytes:
    """As `int64`: 0, and the offset after each LF, CRLF or CR that a whole code unit follows.

    A code unit has `unit` bytes, of which the one numbered `low` is the least significant.
    """

def all_in_braces(data: bytes, edges: Numbers, /) -> bool:
    """Whether each line starts with "{" and ends with "}". `data` starts at the first of the edges."""
