"""What a format owes the planner: how its data divides into parts, and how to read a part."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardline.sources.errors import UsageError
from shardline.sources.hashing import Numbers

Known = Literal["nothing", "counts", "offsets"]

# Reading through a gap of up to so many bytes costs less than another request.
LOCAL_GAP, REMOTE_GAP = 32 << 10, 96 << 10

TABLE_VALUES, TABLE_CHOICE = "table values", "table choice"
"""Two facts of `describe`: what joined tables give the samples, and what tables make of the order."""


class Run(NamedTuple):
    """Successive samples of one part: about a megabyte of them, so that overheads vanish.

    Attributes:
        values: The samples. A `DataError` stands in the place of one that was lost to damage.
        keys: A name for each value, for messages and lookups: a tar key, a row number, a byte offset.
        nbytes: Roughly the memory that the values hold.
        cursors: From `scan` only: for each value, the cursor at which a scan continues after it.
        damaged: Whether any value is a `DataError`.
    """

    values: Any
    keys: Any
    nbytes: int
    cursors: Sequence[int] = ()
    damaged: bool = False


class Drawing(NamedTuple):
    """An epoch is `size` draws with replacement. `sums` are the running sums of the weights, and end at exactly 1."""

    size: int
    sums: NDArray[np.float64]

    @staticmethod
    def of(size: int, weights: NDArray[np.float64]) -> Drawing:
        """The weights must be finite, none below 0, and one above."""
        sums = np.cumsum(weights / weights.max())
        sums /= sums[-1]
        return Drawing(size, sums)


class Reading:
    """The runs of one request. Its bytes may be on their way before the first `next()`."""

    def __init__(self, runs: Iterator[Run], *closers: Callable[[], None]) -> None:
        self._runs, self._closers = runs, closers

    def __iter__(self) -> Iterator[Run]:
        return self._runs

    def close(self) -> None:
        """Release what the request holds, whether or not it was read."""
        try:
            getattr(self._runs, "close", lambda: None)()
        finally:
            for close in self._closers:
                close()


class Catalog:
    """A listed dataset, as a row of parts: shards, byte ranges of text, Parquet row groups.

    With `counts`, the planner calls `read`; without, `scan`. Both return at once, having at most
    asked the storage to read ahead, and both may be called from several threads.

    A `DataError` that a reading raises loses the rest of that request. A reading that can go on
    after damage yields the error in place of what it lost instead. `on_error` decides on both.

    Attributes:
        names: Each part's name for messages, free of credentials.
        counts: Samples in each part, if known.
        block: If any run of rows can be read cheaply, the samples in a block that is worth one read.
        nbytes: The size of the files that hold the data, if known.
        sizes: Without counts: each part's bytes, where that is cheap to know. Orders rest on it.
        urls: The files, with their credentials, if the data is files.
        resumable: False if the data cannot be read a second time.
    """

    names: Sequence[str]
    counts: Numbers | None = None
    block: int | None = None
    nbytes: int | None = None
    sizes: Any = None
    urls: Sequence[str] = ()
    resumable: bool = True
    # How to avoid that readers share a part. Empty if sharing one costs little.
    sharing_remedy: str = "index the shards (shardline index URLS)"
    drawing: Drawing | None = None  # If samples are drawn by weight, how.
    scatters: bool = False  # Samples are shuffled one by one, and are so small that many should be asked for at once.

    @property
    def known(self) -> Known:
        """How much the planner knows. It changes the order, so a checkpoint records it."""
        return "nothing" if self.counts is None else "counts" if self.block is None else "offsets"

    @cached_property
    def bounds(self) -> Numbers:
        """With counts: part p holds the samples numbered from `bounds[p]` up to `bounds[p + 1]`."""
        return np.concatenate([[0], np.cumsum(np.asarray(self.counts))]).astype(np.int64)

    @cached_property
    def sample_bytes(self) -> int:
        """With counts: the mean size of a stored sample, or 0 if that is not known."""
        return (self.nbytes or 0) // max(int(self.bounds[-1]), 1)

    @cached_property
    def weights(self) -> NDArray[np.float64]:
        """Without counts: each part's share of the data, by its size where that is known."""
        sizes = np.ones(len(self.names)) if self.sizes is None else np.maximum(np.asarray(self.sizes, float), 1)
        shares: NDArray[np.float64] = sizes / max(sizes.sum(), 1)
        return shares

    def describe(self) -> dict[str, Any]:
        """A few small JSON facts that tell this data from other data, wherever it is stored."""
        raise NotImplementedError

    def read(self, part: int, rows: Numbers) -> Reading:
        """Give exactly one value for each of `rows`, in that order. Without `block`, they ascend."""
        raise NotImplementedError

    def scan(self, part: int, cursor: int) -> Reading:
        """Give the part's samples from `cursor` on: 0, or one that an earlier scan gave."""
        raise NotImplementedError

    def progress(self, part: int, cursor: int) -> float:
        """About how much of the part lies before a cursor, from 0 to 1."""
        return 0.5 if cursor else 0.0

    def expect(self, part: int, rows: Numbers) -> None:
        """Hear, well ahead, of a `read` to come. Must not block."""

    def close(self) -> None:
        """End any work in the background. The catalog stays usable."""

    def keys(self, part: int, rows: Numbers) -> list[Any]:
        """The keys of `rows`, without reading the samples."""
        raise UsageError(
            f"The keys of {self.names[part]} are not known without reading it. "
            "Index the shards first: shardline index URLS"
        )

    def stored_rows(self, part: int) -> Numbers:
        """With counts: where in the part's file each of its samples lies, counted in samples."""
        return np.arange(self.bounds[part + 1] - self.bounds[part])

    def column_names(self) -> list[str]:
        """The fields whose values can be had without reading the samples."""
        return []

    def column(self, name: str, parts: range) -> Any:
        """One of `column_names` for all samples of some successive parts, as a pyarrow `ChunkedArray`."""
        raise NotImplementedError


def block_of(samples: int, nbytes: int, most_bytes: int) -> int:
    """The samples in a block. These constants fix the order.

    A small dataset is cut into 512 blocks, so that it still shuffles well, unless they would be too small to be
    worth a read: then into blocks of 512 kB, but at least 16.
    """
    size = min(most_bytes, max(nbytes // 512, min(512 << 10, nbytes // 16)))
    return max(size * samples // max(nbytes, 1), 1)


def consecutive(rows: Numbers) -> Iterator[tuple[int, int]]:
    """Cut `rows` into (start, stop) stretches that each count up by one."""
    if len(rows):
        cuts = np.flatnonzero(np.diff(rows) != 1) + 1
        starts = rows[np.concatenate([[0], cuts])]
        stops = rows[np.concatenate([cuts - 1, [len(rows) - 1]])] + 1
        yield from zip(starts.tolist(), stops.tolist())
