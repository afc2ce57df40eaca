"""A source whose data changes within an epoch: files are added, or keys are dropped.

Each state of its data is an edition. A cycle that was begun keeps the order of the edition that it began in, and the
parts of each later edition are put behind that.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from shardline.engine.ordering.order import Order, Runs
from shardline.engine.ordering.spans import Spans, singles, union
from shardline.sources.catalog import Catalog, Reading
from shardline.sources.hashing import Numbers
from shardline.stages.planned import Keys

Edition = list[Any]
"""[how many files there are, the `summary` of each directive that narrows the data, and any check of their choice]."""

_LOOKED_AT_ONCE = 1 << 20


class Grown(Catalog):
    """The parts of the first catalog, and then those that each later one has in addition.

    Attributes:
        edges: The part at which each catalog's begin, and their number in all.
    """

    def __init__(self, catalogs: Sequence[Catalog]) -> None:
        self._catalogs, self._firsts, self.edges, names = catalogs, list[int](), [0], list[str]()
        for catalog in catalogs:
            known = set(names)
            self._firsts.append(
                next((n for n, name in enumerate(catalog.names) if name not in known), len(catalog.names))
            )
            names += catalog.names[self._firsts[-1] :]
            self.edges.append(len(names))
        self.names, self.block, self.nbytes = names, catalogs[0].block, catalogs[-1].nbytes
        self.sharing_remedy, self.urls = catalogs[-1].sharing_remedy, catalogs[-1].urls
        if catalogs[0].counts is not None:
            self.sample_bytes, self.scatters = catalogs[-1].sample_bytes, catalogs[-1].scatters
            self.counts = np.concatenate([np.asarray(c.counts)[first:] for c, first in zip(catalogs, self._firsts)])

    def _own(self, part: int) -> tuple[Catalog, int]:
        number = bisect_right(self.edges, part) - 1
        return self._catalogs[number], part - self.edges[number] + self._firsts[number]

    @cached_property
    def sizes(self) -> Any:
        sizes = [catalog.sizes for catalog in self._catalogs]
        known = all(each is not None for each in sizes)
        return np.concatenate([each[first:] for each, first in zip(sizes, self._firsts)]) if known else None

    def progress(self, part: int, cursor: int) -> float:
        catalog, own = self._own(part)
        return catalog.progress(own, cursor)

    def read(self, part: int, rows: Numbers) -> Reading:
        catalog, own = self._own(part)
        return catalog.read(own, rows)

    def scan(self, part: int, cursor: int) -> Reading:
        catalog, own = self._own(part)
        return catalog.scan(own, cursor)

    def expect(self, part: int, rows: Numbers) -> None:
        catalog, own = self._own(part)
        catalog.expect(own, rows)

    def keys(self, part: int, rows: Numbers) -> list[Any]:
        catalog, own = self._own(part)
        return catalog.keys(own, rows)

    def stored_rows(self, part: int) -> Numbers:
        catalog, own = self._own(part)
        return catalog.stored_rows(own)

    @cached_property
    def planned(self) -> Keys:
        """As `Selection.planned`."""
        catalogs: Sequence[Any] = self._catalogs
        return Keys.join([(each.planned, each.bounds[first]) for each, first in zip(catalogs, self._firsts)])


def dropped_numbers(catalog: Catalog, later: Catalog) -> Numbers:
    """The numbers of the catalog's samples that a later edition, which has the same parts, does not keep."""
    dropped = [np.empty(0, np.int64)]
    for part, first in enumerate(catalog.bounds[:-1].tolist()):
        dropped.append(first + np.flatnonzero(~np.isin(catalog.stored_rows(part), later.stored_rows(part))))
    return np.concatenate(dropped)


def positions_of(numbers: Numbers, order: Order, spans: Spans) -> Spans:
    """Where, within `spans` of an order, these numbers come."""
    positions, found = Runs(spans), []
    for start in range(0, positions.size if len(numbers) else 0, _LOOKED_AT_ONCE):
        some = positions.at(np.arange(start, min(start + _LOOKED_AT_ONCE, positions.size)))
        found.append(singles(some[np.isin(order.at(some), numbers)]))
    return union(found)
