"""A file that is sliced like bytes, for parsers of headers. Only the parts that they look at are fetched."""

from __future__ import annotations

from shardline.sources.storage.lazy import Encoded, read_range, read_ranges, size_of

END_BYTES = 12 << 10  # holds most headers, and the last frame or page of most files
_LEAST_BYTES = 4 << 10


class Sparse:
    """Starts with both ends of the file, which come in one round trip, and keeps what it fetches later."""

    def __init__(self, data: Encoded) -> None:
        self.data, self._size = data, size_of(data)
        if isinstance(data, bytes):
            self._pieces = [(0, data)]
        else:
            ends = [(0, END_BYTES), (self._size - END_BYTES, self._size)]
            ends = ends if self._size > 2 * END_BYTES else [(0, self._size)]
            self._pieces = [(start, piece) for (start, _), piece in zip(ends, read_ranges(data, ends))]

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, where: slice) -> bytes:
        start, stop, _ = where.indices(self._size)
        if start >= stop:
            return b""
        for at, piece in self._pieces[:2] + self._pieces[:1:-1][:8]:
            if at <= start and stop <= at + len(piece):
                return piece[start - at : stop - at]
        piece = read_range(self.data, start, min(max(stop, start + _LEAST_BYTES), self._size))
        self._pieces.append((start, piece))
        return piece[: stop - start]

    def startswith(self, prefixes: bytes | tuple[bytes, ...], at: int = 0) -> bool:
        """As for bytes, with prefixes of up to 16."""
        return self[at : at + 16].startswith(prefixes)

    def tails(self, most: int) -> list[int]:
        """Ever earlier places from which to search the end, of which the first costs no read."""
        sizes = [size for shift in range(0, 16, 2) if (size := END_BYTES << shift) < min(most, self._size)]
        return [max(self._size - size, 0) for size in (*sizes, most)]


Sliced = bytes | Sparse
