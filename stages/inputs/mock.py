"""A source that costs nothing, to measure a model without its loader."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardline.sources.catalog import Catalog, Known, Reading, Run
from shardline.sources.hashing import Numbers
from shardline.stages.base.arguments import check_count
from shardline.stages.base.source import Listed


@dataclass(frozen=True, eq=False, repr=False)
class Mock(Listed):
    """`length` copies of one sample. See `sl.mock`."""

    sample: Any = field(repr=False)
    length: int

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("The length", self.length, 0)

    def catalog(self, storage: Any, known: Known | None) -> Catalog:
        return _Copies(self.sample, int(self.length))


class _Copies(Catalog):
    names, block = ("the mock",), 1

    def __init__(self, sample: Any, length: int) -> None:
        self._sample, self._length, self.counts = sample, length, np.array([length], np.int64)

    def describe(self) -> dict[str, Any]:
        return {"samples": self._length}

    def read(self, part: int, rows: Numbers) -> Reading:
        return Reading(Run(self._copies(len(keys)), keys, 0) for keys in np.split(rows, range(256, len(rows), 256)))

    def _copies(self, count: int) -> list[Any]:
        # A later stage may assign to a field. The fields themselves are shared, which is the point.
        if isinstance(self._sample, (dict, list)):
            return [copy.copy(self._sample) for _ in range(count)]
        return [self._sample] * count

    def keys(self, part: int, rows: Numbers) -> list[Any]:
        return list(rows.tolist())
