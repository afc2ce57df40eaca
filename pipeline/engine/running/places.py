"""Places stand in for samples on their way to Ray, so that the trainer shuffles and groups them without reading any."""

from __future__ import annotations

import os
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from typing import Any, NamedTuple

import numpy as np

from shardline.engine.running.program import Fetch
from shardline.sources.catalog import Catalog, Reading, Run
from shardline.sources.errors import DataError, ShardlineError
from shardline.sources.formats.loose import LooseCatalog
from shardline.sources.hashing import Numbers
from shardline.sources.shards.catalog import ShardCatalog
from shardline.sources.storage.urls import local_path, scheme
from shardline.stages.base.items import HOLE, Items, Padding, as_list, duplicate, repeat_of
from shardline.stages.selection import Selection

_OPEN_READINGS = 64


def is_addressable(catalog: Catalog) -> bool:
    """Whether any process that has a copy of the catalog can cheaply read any of its samples."""
    if isinstance(catalog, Selection) and catalog.planned is None:
        catalog = catalog._whole
    return isinstance(catalog, (ShardCatalog, LooseCatalog)) and catalog.block is not None


class Origin(NamedTuple):
    """The source with this `number`. A sample that it loses either `leaves_holes` or ends the pass."""

    number: int
    leaves_holes: bool
    catalog_id: int
    sample_bytes: int


class Address:
    """Where a sample lies. Until that is fetched, its label has the row in place of the key."""

    __slots__ = ("catalog", "origin", "part", "row")

    def __init__(self, origin: Origin, part: int, row: int, catalog: Catalog | None = None) -> None:
        self.origin, self.part, self.row, self.catalog = origin, part, row, catalog

    @property
    def nbytes(self) -> int:
        """It counts for what will be fetched."""
        return self.origin.sample_bytes

    def __deepcopy__(self, memo: Any) -> Address:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Address, (self.origin, self.part, self.row)  # A worker is sent each catalog only once.


def read_addresses(catalog: Catalog, number: int, leaves_holes: bool, part: int, rows: Numbers) -> Reading:
    """Like `catalog.read`, with no I/O."""
    origin, listed = Origin(number, leaves_holes, id(catalog), catalog.sample_bytes), rows.tolist()
    values = [Address(origin, part, row, catalog) for row in listed]
    return Reading(iter([Run(values, listed, origin.sample_bytes * len(listed))]))


def members(items: Items) -> Iterator[tuple[Any, Any]]:
    """The value and the label of each sample among some samples or groups."""
    for value, label in zip(as_list(items.values), as_list(items.labels)):
        if type(value) is Items:
            yield from members(value)
        else:
            yield value, label


def addresses_in(items: Items) -> list[Address]:
    """Those among some samples or groups."""
    return [value for value, _ in members(items) if type(value) is Address]


def stamp(url: str) -> tuple[int, int] | None:
    """Tells a local file from another machine's of the same name."""
    if scheme(url) == "file":
        with suppress(OSError, ValueError):
            about = os.stat(local_path(url))
            return about.st_size, about.st_mtime_ns
    return None


def label_of(value: Any, label: Any) -> Any:
    """For a message: the label with the key, if the sample is not fetched yet."""
    if type(value) is not Address or value.catalog is None:
        return label
    with suppress(ShardlineError):
        return value.catalog.names[value.part], value.catalog.keys(value.part, np.array([value.row]))[0]
    return label


def fetched(items: Items, catalog_of: Callable[[Address], Any]) -> tuple[Items, list[Fetch]]:
    """The items with samples in their places, up to the first that has lost one and may not have a hole."""
    wanted = defaultdict[Origin, list[Address]](list)
    for address in addresses_in(items):
        wanted[address.origin].append(address)
    found, fetches = dict[tuple[Origin, int, int], tuple[Any, Any]](), []
    for origin, own in wanted.items():
        began, catalog = time.perf_counter(), catalog_of(own[0])
        for part, row, value, key in _read(catalog, own):
            found[origin, part, row] = value, (catalog.names[part], key)
        values = (found[origin, address.part, address.row][0] for address in own)
        errors = [(at, value) for at, value in enumerate(values) if isinstance(value, DataError)]
        fetches.append(Fetch(origin.number, origin.leaves_holes, len(own), time.perf_counter() - began, errors))
    return (_filled(items, found, set()) if found else items), fetches


def _read(catalog: Catalog, wanted: list[Address]) -> Iterator[tuple[int, int, Any, Any]]:
    """Each sample's part, row, value and key. Neighbours share a request, and many parts are asked at once."""
    by_part = defaultdict[int, set[int]](set)
    for address in wanted:
        by_part[address.part].add(address.row)
    requests = deque((part, np.array(sorted(rows), np.int64)) for part, rows in by_part.items())
    for request in requests:
        catalog.expect(*request)
    started = deque[tuple[int, Numbers, Reading]]()
    try:
        while requests or started:
            while requests and len(started) < _OPEN_READINGS:
                part, rows = requests.popleft()
                try:
                    started.append((part, rows, catalog.read(part, rows)))
                except DataError as error:
                    yield from ((part, row, error, "") for row in rows.tolist())
            if started:
                part, rows, reading = started.popleft()
                yield from ((part, row, *pair) for row, pair in zip(rows.tolist(), _whole(reading, len(rows))))
    finally:
        for _, _, reading in started:
            reading.close()


def _whole(reading: Reading, count: int) -> list[tuple[Any, Any]]:
    pairs: list[tuple[Any, Any]] = []
    try:
        with closing(reading):
            for run in reading:
                pairs += zip(run.values, run.keys)
    except DataError as error:
        del pairs[count - 1 :]  # A check that ends the reading must not go unheard.
        pairs += [(error, "")] * (count - len(pairs))
    return pairs


def _filled(items: Items, found: dict[Any, tuple[Any, Any]], used: set[Any]) -> Items:
    values, labels = [], []
    for value, label in zip(as_list(items.values), as_list(items.labels)):
        if type(value) is Items:
            size, value = len(value), _filled(value, found, used)
            if len(value) < size:
                break
            label = value.labels[0] if size else label
        elif type(value) is Address:
            sample, own = found[place := (value.origin, value.part, value.row)]
            if isinstance(sample, DataError) and not value.origin.leaves_holes:
                break
            value = HOLE if isinstance(sample, DataError) else duplicate(sample) if place in used else sample
            label = repeat_of(own) if isinstance(label, Padding) else own
            used.add(place)
        values.append(value)
        labels.append(label)
    kept = items[: len(values)]
    return Items(values, kept.seeds, labels, kept.own_ids, kept.own_credits)
