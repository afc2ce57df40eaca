"""A catalog whose samples have a table's columns as further fields."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline.sources.catalog import Catalog, Reading, Run
from shardline.sources.errors import DataError, UsageError
from shardline.sources.extras import require
from shardline.sources.hashing import Numbers, digest
from shardline.sources.joins.divided import Divided
from shardline.sources.joins.pages import Alignment
from shardline.sources.joins.shard_fields import FieldRequest, OtherShards
from shardline.sources.joins.store import PRESENT, ROWS

_RUN_BYTES = 1 << 20


class Joined(Catalog):
    """The samples of `base`, in its order, each with the values of its row, or with None where it has no row.

    Attributes:
        name: The table, for messages.
        fields: For each name that is added to the samples, its name in the table.
        missing: For each part, how many samples have no row.
    """

    def __init__(
        self,
        base: Catalog,
        name: str,
        fields: dict[str, str],
        alignment: Alignment,
        parts: Numbers,
        shards: OtherShards | None = None,
    ) -> None:
        """`parts` gives the alignment's number for each part of `base`."""
        self.base, self.name, self.fields = base, name, fields
        self._alignment, self._parts, self._shards = alignment, parts, shards
        self.names, self.counts, self.block, self.nbytes = base.names, base.counts, base.block, base.nbytes
        self.urls, self.sharing_remedy, self.resumable = base.urls, base.sharing_remedy, base.resumable
        self.missing: Numbers = np.array(alignment.footer["parts"]["missing"], np.int64)[parts]
        firsts = np.cumsum([0, *alignment.footer["parts"]["samples"]], dtype=np.int64)
        # Where each part's values begin in a column of the alignment, and how many such a column has.
        self._starts, self._length = firsts[parts], int(firsts[-1])
        taken, earlier = {"__key__", "__url__"} if isinstance(base.describe().get("shards"), int) else set(), base
        while isinstance(earlier, (Joined, Divided)):
            taken, earlier = taken | set(earlier.fields), earlier.base
        self._refuse_taken(taken, "The samples already have")

    def _refuse_taken(self, names: Any, owner: str) -> None:
        for name in self.fields:
            if name in names:
                raise UsageError(
                    f"{owner} a field {name!r}, which {self.name} would replace. Name the columns to join, and give "
                    f'this one another name: columns={{"new_{name.strip("_")}": "{self.fields[name]}"}}.'
                )

    def digests(self, field: str) -> NDArray[np.uint64]:
        """For each part, a fingerprint of its values in one of `fields`."""
        return self._alignment.directory(self.fields[field]).digests[self._parts]

    @cached_property
    def _description(self) -> dict[str, Any]:
        facts = self.base.describe()
        own = {name: digest(self.digests(name).tolist()) for name in self.fields}
        return facts | {"table values": digest([facts.get("table values"), own])}

    def describe(self) -> dict[str, Any]:
        return dict(self._description)

    def keys(self, part: int, rows: Numbers) -> list[Any]:
        return self.base.keys(part, rows)

    def stored_rows(self, part: int) -> Numbers:
        return self.base.stored_rows(part)

    def close(self) -> None:
        self._alignment.hints.clear()
        if self._shards:
            self._shards.catalog.close()
        self.base.close()

    def column_names(self) -> list[str]:
        names = [name for name in self.base.column_names() if name not in self.fields]
        return names if self._shards else [*names, *self.fields]

    def column(self, name: str, parts: range) -> Any:
        return self._column(self.fields[name], parts) if name in self.fields else self.base.column(name, parts)

    def _column(self, column: str, parts: range) -> Any:
        starts, kind = self._starts[parts.start : parts.stop], self._alignment.directory(column).schema.field(0).type
        stops = starts + np.diff(self.bounds[parts.start : parts.stop + 1])
        # Parts that follow each other in the alignment too are read at once.
        begins, ends = np.ones((2, len(starts)), bool)
        begins[1:] = ends[:-1] = starts[1:] != stops[:-1]
        stretches = zip(starts[begins].tolist(), stops[ends].tolist())
        pages = [page for start, stop in stretches for page in self._alignment.stretch(column, start, stop)]
        return require("pyarrow", "parquet").chunked_array(pages, kind)

    def present(self, parts: range) -> NDArray[np.bool_]:
        """Whether each sample of some successive parts has a row."""
        if not self.missing[parts.start : parts.stop].any():
            return np.ones(self.bounds[parts.stop] - self.bounds[parts.start], bool)
        return np.array(self._column(PRESENT, parts).to_numpy(), bool)

    def _samples(self, part: int, rows: Numbers) -> Numbers:
        samples: Numbers = np.asarray(rows, np.int64) + self._starts[part]
        return samples

    def expect(self, part: int, rows: Numbers) -> None:
        self.base.expect(part, rows)
        if self._shards:
            self._shards.expect(self._samples(part, rows))
        else:
            self._fetch_ahead(part, rows)

    def _fetch_ahead(self, part: int, rows: Numbers) -> None:
        if not self._alignment.file.is_local:
            samples = self._samples(part, rows)
            for column in self.fields.values():
                if not self._alignment.holds(column, samples):
                    self._alignment.expect(column, samples)

    def read(self, part: int, rows: Numbers) -> Reading:
        reading, samples = self.base.read(part, rows), self._samples(part, rows)
        if self._shards:
            request = FieldRequest(self._shards, samples)
            return Reading(self._with_fields(reading, request, part), request.close, reading.close)
        self._fetch_ahead(part, rows)
        return Reading(self._with_columns(reading, samples, part), reading.close)

    @cached_property
    def _most_rows(self) -> int:
        """How many samples' values fill a run. Small samples may be joined to large embeddings."""
        places = [self._alignment.footer["columns"][column] for column in self.fields.values()]
        nbytes = sum(stop - start for start, stop, *_ in places)
        return max(1, _RUN_BYTES * self._length // max(nbytes, 1))

    def _with_columns(self, reading: Reading, samples: Numbers, part: int) -> Iterator[Run]:
        wanted, done, values_of = samples.tolist(), 0, self._alignment.values
        for whole in reading:
            for start in range(0, len(whole.values), self._most_rows):
                run = _piece(whole, start, start + self._most_rows)
                own, columns, nbytes = wanted[done : (done := done + len(run.values))], [], run.nbytes
                for column in self.fields.values():
                    values, size = values_of(column, own)
                    columns.append(values)
                    nbytes += size
                self._add(run, columns, part)
                yield Run(run.values, run.keys, nbytes, (), run.damaged)

    def _with_fields(self, reading: Reading, request: FieldRequest, part: int) -> Iterator[Run]:
        for whole in reading:
            start = 0
            while start < len(whole.values):
                others = request.take(len(whole.values) - start)
                run = _piece(whole, start, start := start + len(others))
                if any(isinstance(other, DataError) for other in others):
                    values = [
                        DataError(f"{self.names[part]}, key {key!r}: its joined fields cannot be read. {other}")
                        if isinstance(other, DataError) and not isinstance(sample, DataError)
                        else sample
                        for key, sample, other in zip(run.keys, run.values, others)
                    ]
                    run = run._replace(values=values, damaged=True)
                others = [other if isinstance(other, dict) else {} for other in others]
                columns = [[other.get(field) for other in others] for field in self.fields.values()]
                self._add(run, columns, part)
                yield run._replace(nbytes=run.nbytes + sum(len(data or b"") for each in columns for data in each))

    def _add(self, run: Run, columns: Sequence[list[Any]], part: int) -> None:
        """Give each sample of `run` its value in each of `columns`."""
        for name, values in zip(self.fields, columns):
            for at, (sample, value) in enumerate(zip(run.values, values)):
                if not (run.damaged and isinstance(sample, DataError)):
                    if name in sample:
                        self._refuse_taken([name], f"The sample {run.keys[at]!r} of {self.names[part]} already has")
                    sample[name] = value


class JoinedRows(Joined):
    """A sample for each row that a sample of `whole` has. One without rows is there once, with None.

    Attributes:
        undivided: The samples of `whole`, with no further field. It tells which of them have rows.
    """

    base: Divided

    def __init__(
        self,
        whole: Catalog,
        name: str,
        fields: dict[str, str],
        alignment: Alignment,
        parts: Numbers,
        shards: OtherShards | None = None,
    ) -> None:
        self.undivided = Joined(whole, name, {}, alignment, parts)
        counts = (self.undivided._column(ROWS, range(part, part + 1)).to_numpy() for part in range(len(parts)))
        divided = Divided(whole, (np.maximum(each, 1) for each in counts))
        own = parts[[each.part for each in divided.stretches]]
        super().__init__(divided, name, fields, alignment, own, shards)
        firsts = np.cumsum([0, *alignment.footer["parts"]["rows"]], dtype=np.int64)
        earlier = np.array([each.earlier for each in divided.stretches], np.int64)
        self._starts, self._length = firsts[own] + earlier, int(firsts[-1])
        self.missing = np.zeros(len(own), np.int64)


def _piece(run: Run, start: int, stop: int) -> Run:
    if start == 0 and stop >= len(run.values):
        return run
    values = run.values[start:stop]
    damaged = run.damaged and any(isinstance(value, DataError) for value in values)
    return Run(values, run.keys[start:stop], run.nbytes * len(values) // len(run.values), (), damaged)
