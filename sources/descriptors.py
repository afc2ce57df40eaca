"""Read an open file by offset."""

import os


def read_at(descriptor: int, start: int, stop: int) -> bytes:
    """Bytes of a file. Threads and forked processes may share the descriptor."""
    pieces = []
    # A gigabyte at a time, since macOS refuses a read of 2 GB.
    while start < stop and (piece := os.pread(descriptor, min(stop - start, 1 << 30), start)):
        pieces.append(piece)
        start += len(piece)
    return b"".join(pieces)
