"""What of each sample is compared with the table, and how to tell cheaply that it has not changed."""

from __future__ import annotations

import copy
import warnings
from contextlib import closing
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np

from shardline.sources.catalog import Catalog
from shardline.sources.codecs.text import parse_json
from shardline.sources.errors import DataError, ShardlineWarning, UsageError
from shardline.sources.joins.catalog import Joined
from shardline.sources.joins.divided import Divided
from shardline.sources.joins.ids import concatenated, ids_of_column, ids_of_values
from shardline.sources.joins.options import JoinOptions
from shardline.sources.joins.pairing import tail
from shardline.sources.shards.catalog import ShardCatalog
from shardline.sources.shards.sidecar import CHECKSUMS
from shardline.sources.storage import redact


class SampleIds:
    """The ids of a catalog's samples.

    Attributes:
        match: The column or the field that holds them. None for the keys.
        files: The parts of each file: one for a shard, and its row groups for a Parquet file.
        are_segments: Whether the samples were made by dividing others.
    """

    def __init__(self, base: Catalog, options: JoinOptions) -> None:
        self.base, self._root = base, base
        self._joins: list[Joined] = []
        while isinstance(self._root, Joined):
            self._joins.append(self._root)
            self._root = self._root.base
        facts = {} if isinstance(self._root, ShardCatalog) else self._root.describe()
        if facts.get("batch_rows"):
            raise UsageError("A table is joined to single rows, not to batches of them. Leave batch_rows out.")
        if base.counts is None or (isinstance(self._root, ShardCatalog) and not all(self._root.indexes)):
            raise UsageError("A join needs the keys before anything is read. Index the shards: shardline index URLS")
        self.counts: list[int] = base.counts.tolist()
        self.match = None if options.match == "__key__" and not facts else options.match
        self.files = [range(part, part + 1) for part in range(len(base.names))]
        self.are_segments = isinstance(self._root, Divided)
        if facts.get("format") == "table" or self.are_segments:
            runs = (list(parts) for _, parts in groupby(range(len(base.names)), base.names.__getitem__))
            self.files = [range(parts[0], parts[-1] + 1) for parts in runs]
        if facts.get("format") == "table":
            names = base.column_names()
            self.match = self.match or next((name for name in options.id_columns if name in names), None)
            if self.match is None:
                raise UsageError(
                    f"The source has no column {options.id_columns[0]!r}. Pass the one to compare with the table as "
                    f"match=. It has {names[:50]}."
                )
        self._is_column = self.match in base.column_names()
        self._owner = next((join for join in self._joins if set(self._prefixes()) & join.fields.keys()), None)

    def _prefixes(self) -> list[str]:
        """The fields that `match` may lie in, longest first: "meta.json.id" gives it, "meta.json" and "meta"."""
        steps = [] if self.match is None else [self.match] if self._is_column else self.match.split(".")
        return [".".join(steps[:count]) for count in range(len(steps), 0, -1)]

    def read(self, parts: range) -> Any:
        """The ids of one file's samples."""
        if self.match is None:
            keys = (self.base.keys(part, np.arange(self.counts[part])) for part in parts)
            return concatenated([ids_of_values(own, "A key") for own in keys])
        what = f"match={self.match!r} in {self.base.names[parts[0]]}"
        if self._is_column:
            return ids_of_column(self.base.column(self.match, parts), what)
        return ids_of_values([value for part in parts for value in self._read_field(part, self.match)], what)

    def _read_field(self, part: int, match: str) -> list[Any]:
        catalog, prefixes = self._owner or self._root, self._prefixes()
        if isinstance(catalog, ShardCatalog):  # The source's own choice of fields may lack this one, and fetches more.
            catalog = copy.copy(catalog)
            catalog._options = replace(catalog._options, fields=frozenset(prefixes))
        values: list[Any] = []
        lost: list[str] = []
        with closing(catalog.read(part, np.arange(self.counts[part]))) as reading:
            for run in reading:
                for key, sample in zip(run.keys, run.values):
                    try:
                        values.append(_value_in(sample, match, prefixes))
                    except DataError as error:
                        values.append(None)
                        lost.append(f"{key!r}: {error}")
        if lost:
            warnings.warn(
                f"{self.base.names[part]}: {match!r} cannot be read in {len(lost):,} of the samples, which get no row. "
                f"Restore the shard, and then delete any stored alignment. The first is {lost[0]}",
                ShardlineWarning,
                stacklevel=2,
            )
        return values

    def names(self, depth: int) -> list[str]:
        """A name for each part that stays the same when the data is moved, from the last `depth` names of its path."""
        return [
            tail(self.base.names[part], depth) + (f"#{part - parts[0]}" if part > parts[0] else "")
            for parts in self.files
            for part in parts
        ]

    def marks(self) -> list[str] | None:
        """For each part, a fingerprint that changes with its ids. None where only reading them tells."""
        if self._owner is not None:
            name = next(name for name in self._prefixes() if name in self._owner.fields)
            return [f"{mark:x}" for mark in self._owner.digests(name).tolist()]
        if not isinstance(self._root, ShardCatalog):
            return None
        entries = [index.entry for index in self._root.indexes if index is not None]
        if self.match is not None and not all(entry.flags & CHECKSUMS for entry in entries):
            return None
        return [f"{entry.mark if self.match is None else entry.tag:x}" for entry in entries]

    def file_urls(self) -> list[str]:
        """The URL of each of `files`."""
        urls = {redact(url): url for url in self.base.urls}
        return [urls[redact(self.base.names[parts[0]])] for parts in self.files]


def _value_in(sample: Any, match: str, prefixes: list[str]) -> Any:
    if isinstance(sample, DataError):
        raise sample
    field = next((name for prefix in prefixes for name in (prefix, prefix.lower()) if name in sample), None)
    if field is None:
        return None
    value, steps = sample[field], match[len(field) :].split(".")[1:]
    if not steps:
        return value.strip() if isinstance(value, bytes) else value
    if isinstance(value, bytes | str):
        value = parse_json(value if isinstance(value, str) else value.decode("utf-8-sig", "surrogateescape"))
    for step in steps:
        value = value.get(step) if isinstance(value, dict) else None
    return value
