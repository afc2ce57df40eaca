"""What a format is made of: its options, and a catalog of its files."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import Any, ClassVar

import numpy as np

from shardline.sources.catalog import Catalog, Known, Reading, Run, block_of
from shardline.sources.errors import DataError, ShardlineWarning
from shardline.sources.formats.files import File, describe_files
from shardline.sources.formats.spans import Piece, Spans
from shardline.sources.hashing import Numbers, digest
from shardline.sources.storage import Storage, Urls

BLOCK_BYTES = 2_000_000
_HELD_OUT = {"test", "val", "valid", "validation", "dev", "eval"}


class Format:
    """A kind of file. Subclass it as a frozen dataclass: its fields are the source's options, after `urls`.

    Attributes:
        suffixes: The endings of its files, by which they are picked from a folder, and known to the commands.
    """

    suffixes: ClassVar[tuple[str, ...]] = ()

    def open(self, storage: Storage, urls: Urls, known: Known | None) -> Catalog:
        """List the data. Every rank must get the same catalog.

        Args:
            storage: Reads any URL, with retries, read-ahead and the cache: `read(url, start, stop)` gives bytes.
            known: If a state was saved with "nothing" known, an index that has appeared since must not be used.
        """
        raise NotImplementedError


def warn_of_splits(urls: Urls, catalog: Catalog) -> None:
    """Warn if one folder or pattern has given files for training and files that are meant to be held out."""
    names = (
        catalog.names
        if isinstance(urls, str | os.PathLike) and not {*"{:"} & {*os.fspath(urls).rpartition("://")[2]}
        else ()
    )
    common = len(os.path.commonprefix(list(names)).rpartition("/")[0])  # noqa: RUF071
    words = {name: set(re.findall("[a-z]+", name[common:].lower())) for name in dict.fromkeys(names)}
    training = next((name for name, own in words.items() if "train" in own), None)
    if training and (
        held := next((name for name, own in words.items() if own & _HELD_OUT and "train" not in own), None)
    ):
        message = f"{training} and {held} are read together, but look like two splits. Name the files of one."
        warnings.warn(message, ShardlineWarning, stacklevel=2)


class FileCatalog(Catalog):
    """A catalog with a part for each file. A sample's key is its row, plus 10**13 for each file before its own.

    Args:
        facts: The options that decide what the samples are, as JSON. A state is refused if they differ.
        counts: The samples in each file, if any of them can be read by itself. They are then shuffled in blocks.
    """

    def __init__(
        self, storage: Storage, files: Sequence[File], facts: dict[str, Any], counts: Sequence[int] | None = None
    ) -> None:
        self.storage, self.files, self.facts = storage, files, facts
        self.names, self.urls = [file.name for file in files], [file.url for file in files]
        if all(file.size is not None for file in files):
            self.nbytes = sum(file.size or 0 for file in files)
        if counts is not None:
            self.counts = np.array(counts, np.int64)
            self.block = block_of(int(self.counts.sum()), self.nbytes or 0, BLOCK_BYTES)
        if empty := [file.name for file in files if file.size == 0]:
            message = f"Empty files: {len(empty)} of {len(files)}, such as {empty[0]}. Did an export or a copy fail?"
            warnings.warn(message, ShardlineWarning, stacklevel=2)

    def describe(self) -> dict[str, Any]:
        counts = {} if self.counts is None else {"counts": digest(self.counts.tolist())}
        return {**self.facts, **describe_files(self.files), "parts": len(self.names), **counts}

    def keys(self, part: int, rows: Numbers) -> list[Any]:
        if self.counts is None:
            return super().keys(part, rows)
        return list((rows + self.files[part].first_key).tolist())

    def read_spans(
        self, part: int, rows: Numbers, starts: Numbers, stops: Numbers, parse: Callable[[bytes], Any]
    ) -> Reading:
        """A `read` of samples that each lie in a byte range. Near ranges are fetched together, and ahead of time.

        `parse` makes a sample of its bytes. A `DataError` that it raises gains the file and the offset, and costs
        only that sample.
        """
        name = self.names[part]

        def parse_all(piece: Piece) -> list[Any]:
            values = []
            for start, stop in zip(piece.starts.tolist(), piece.stops.tolist()):
                try:
                    values.append(parse(piece.data[start:stop]))
                except DataError as error:
                    values.append(DataError(f"{name}, the sample at byte {piece.offset + start:,}: {error}"))
            return values

        return self._read_pieces(part, rows, starts, stops, parse_all)

    def _read_pieces(
        self, part: int, rows: Numbers, starts: Numbers, stops: Numbers, parse: Callable[[Piece], list[Any]]
    ) -> Reading:
        """`read_spans`, with a function that makes all the samples of a piece at once."""
        spans = Spans(self.storage, self.files[part], starts, stops)

        def runs() -> Iterator[Run]:
            with closing(spans):
                for piece in spans:
                    values, keys = parse(piece), self.keys(part, rows[piece.first : piece.first + len(piece.starts)])
                    damaged = any(issubclass(kind, DataError) for kind in set(map(type, values)))
                    yield Run(values, keys, int((piece.stops - piece.starts).sum()), (), damaged)

        return Reading(runs(), spans.close)
