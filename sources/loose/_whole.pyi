from collections.abc import Sequence

def read_files(wanted: Sequence[tuple[bytes, int, int]], /) -> list[bytes | None]:
    """The content for each path, size and time of change in nanoseconds. None if it cannot be read, or differs."""
