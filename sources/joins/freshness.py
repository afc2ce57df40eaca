"""Record what a stored alignment was made from, and check that the data is still that."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from shardline.sources.errors import ShardlineWarning, StaleIndexError
from shardline.sources.hashing import Numbers
from shardline.sources.joins.digests import digest_of
from shardline.sources.joins.options import JoinOptions
from shardline.sources.joins.pairing import pair, tail, telling_depth
from shardline.sources.joins.sample_ids import SampleIds
from shardline.sources.joins.shard_tables import ShardTables
from shardline.sources.joins.store import REALIGN
from shardline.sources.joins.tables import Tables
from shardline.sources.shards.background import concurrently
from shardline.sources.storage import Stat, Storage, redact

T = TypeVar("T")
R = TypeVar("R")

_SLOW_HASH_BYTES = 1 << 30


class Fit(NamedTuple):
    """How an alignment serves the data.

    Attributes:
        parts: The alignment's number for each part.
        tables: For each table file that it records and that is needed, that file's number now.
    """

    parts: Numbers
    tables: dict[int, int]


class Inputs:
    """The samples, the table and the options of a join, as a footer records them."""

    def __init__(self, storage: Storage, samples: SampleIds, tables: Tables, options: JoinOptions) -> None:
        self._storage, self._samples, self._tables, self._options = storage, samples, tables, options
        self._urls = tables.files.urls

    def _each(self, function: Callable[[T], R], items: Sequence[T], urls: Sequence[str]) -> list[R]:
        return list((map if all(map(self._storage.is_local, urls)) else concurrently)(function, items))

    def _stat(self, number: int) -> Stat:
        if isinstance(self._tables, ShardTables):  # Reading checks each shard against its index.
            entry = self._tables.indexes[number].entry
            return Stat(entry.size, f"{entry.tag:x}")
        return self._storage.stat(self._urls[number])

    def _hash(self, number: int) -> str | None:
        if isinstance(self._tables, ShardTables):
            return self._stat(number).version
        state = hashlib.sha256()
        with self._storage.open(self._urls[number]) as stream:
            while piece := stream.piece():
                state.update(piece)
        return state.hexdigest()[:32]

    def _versions(self) -> list[str | None]:
        """For each file of samples, what changes when it is replaced."""
        if self._samples.are_segments:  # Their keys change with a table too.
            return [None] * len(self._samples.files)
        urls = self._samples.file_urls()
        return [version and f"{size} {version}" for size, version in self._each(self._storage.stat, urls, urls)]

    def record_tables(self) -> list[list[Any]]:
        """To be called before the table is read: the storage then holds each file to the version that is recorded."""
        depth = telling_depth(self._urls)

        def record(number: int) -> list[Any]:
            return [tail(self._urls[number], depth), *self._stat(number), self._hash(number)]

        return list(concurrently(record, range(len(self._urls))))

    def record_parts(self, ids: Callable[[int], Any], pairs: list[int] | None) -> dict[str, Any]:
        """`ids` gives those of a file of samples, and `pairs` its table."""
        samples, versions = self._samples, None

        def by_part(values: Iterable[Any]) -> list[Any]:
            return [value for value, parts in zip(values, samples.files) for _ in parts]

        if (marks := samples.marks()) is None:
            marks = by_part(f"{digest_of(ids(file)):x}" for file in range(len(samples.files)))
            versions = by_part(self._versions())
        depth = telling_depth(samples.base.names)
        names, tables = samples.names(depth), pairs and by_part(pairs)
        return {"depth": depth, "names": names, "marks": marks, "versions": versions, "tables": tables}

    def record_options(self) -> dict[str, Any]:
        options = self._options
        duplicates = "all" if options.many else options.duplicates
        facts = {"on": self._tables.on, "match": self._samples.match, "duplicates": duplicates}
        return facts | {"all": options.columns is None}

    def check(self, footer: dict[str, Any], name: str) -> Fit:
        """Raise unless the alignment `name` holds what aligning would give now."""
        try:
            self._check_options(footer)
            parts = self._find_parts(footer["parts"])
            tables = self._find_tables(footer, parts)
            self._check_tables(footer["tables"], tables, name)
        except _Differs as cause:
            raise StaleIndexError(f"The alignment {name} does not fit this join: {cause}. {REALIGN}") from None
        return Fit(np.array(parts, np.int64), tables)

    def _check_options(self, footer: dict[str, Any]) -> None:
        then, now = footer["options"], self.record_options()
        if then["on"] not in self._options.id_columns and not isinstance(self._tables, ShardTables):
            raise _Differs(f"it was made with on={then['on']!r}")
        if (then["duplicates"] == "all") != self._options.many:
            raise _Differs(f"it was made with many={not self._options.many}")
        for option in ("match", "duplicates"):
            if then[option] != now[option]:
                raise _Differs(f"it was made with {option}={then[option]!r}")
        held = [name for name in footer["columns"] if not name.startswith("\0")]
        if (now["all"] and not then["all"]) or not set(self._options.wanted or ()) <= set(held):
            raise _Differs(f"it holds only the columns {held[:50]}")

    def _find_parts(self, then: dict[str, Any]) -> list[int]:
        samples, numbers = self._samples, {name: number for number, name in enumerate(then["names"])}
        parts = [numbers.get(name, -1) for name in samples.names(then["depth"])]
        for part, number in enumerate(parts):
            if number < 0:
                raise _Differs(f"it was made without {samples.base.names[part]}")
        marks = samples.marks()
        if marks is None:
            marks, versions, reread = [], self._versions(), list[int]()

            def mark(file: int) -> str:
                number = parts[samples.files[file][0]]
                if then["versions"] and versions[file] and versions[file] == then["versions"][number]:
                    return str(then["marks"][number])
                reread.append(file)
                return f"{digest_of(samples.read(samples.files[file])):x}"

            for own, found in zip(samples.files, self._each(mark, range(len(versions)), samples.base.urls)):
                marks += [found] * len(own)
            is_slow = len(reread) * (samples.base.nbytes or 0) >= _SLOW_HASH_BYTES * len(versions)
            if is_slow and not samples.are_segments:
                message = f"The data was copied or touched after it was aligned, so its ids are read again. {REALIGN}"
                warnings.warn(message, ShardlineWarning, stacklevel=2)
        for part, number in enumerate(parts):
            if (samples.counts[part], marks[part]) != (then["samples"][number], then["marks"][number]):
                raise _Differs(f"{samples.base.names[part]} has other samples now")
        return parts

    def _find_tables(self, footer: dict[str, Any], parts: list[int]) -> dict[int, int]:
        then, samples, tables = footer["parts"], self._samples, dict[int, int]()
        if then["tables"] is not None:
            names = [samples.base.names[own[0]] for own in samples.files]
            for name, own, now in zip(names, samples.files, pair(names, self._urls)):
                before = then["tables"][parts[own[0]]]
                if (before < 0) != (now < 0) or tables.setdefault(before, now) != now:
                    raise _Differs(f"{name} is paired with another table file now")
            tables.pop(-1, None)
            if not self._options.many and not any(then["missing"][number] for number in parts):
                return tables  # No other file has a say.
        if len(footer["tables"]) != len(self._urls):
            raise _Differs(f"it was made from {len(footer['tables']):,} table files, not {len(self._urls):,}")
        others = [number for number in range(len(self._urls)) if number not in tables]
        return tables | dict(zip(others, sorted(set(range(len(self._urls))) - set(tables.values()))))

    def _check_tables(self, records: list[list[Any]], tables: dict[int, int], name: str) -> None:
        def check(numbers: tuple[int, int]) -> int:
            """Return how many bytes had to be read."""
            (label, size, version, content), url = records[numbers[0]], self._urls[numbers[1]]
            stat = self._stat(numbers[1])
            if version and stat == (size, version) and label == tail(url, label.count("/") + 1):
                return 0
            if (size and stat.size and stat.size != size) or self._hash(numbers[1]) != content:
                raise _Differs(f"{redact(url)} has changed")
            return 0 if isinstance(self._tables, ShardTables) else stat.size or 0

        if (hashed := sum(self._each(check, list(tables.items()), self._urls))) >= _SLOW_HASH_BYTES:
            warnings.warn(
                f"The table was copied or touched after {name} was made, so each process reads {hashed / 1e9:,.1f} GB "
                f"to find that it is the same. {REALIGN}",
                ShardlineWarning,
                stacklevel=2,
            )


class _Differs(Exception):
    """Its message tells what is no longer as it was."""
