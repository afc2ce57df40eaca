"""Pack the samples of another format: copy each part as fields, then fill each shard from the copies."""

from __future__ import annotations

import json
import secrets
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import chain, islice, pairwise
from typing import Any, ClassVar

import numpy as np

from shardline.sources.catalog import Catalog
from shardline.sources.errors import DataError, UsageError
from shardline.sources.extras import require
from shardline.sources.formats.base import warn_of_splits
from shardline.sources.hashing import Numbers
from shardline.sources.loose import labels
from shardline.sources.loose.finding import Rules
from shardline.sources.loose.naming import safe_key
from shardline.sources.shards.background import concurrently
from shardline.sources.storage import Storage, redact
from shardline.tools.detecting import FormatOptions, open_source, samples_of
from shardline.tools.jobs.journal import unseal, versions
from shardline.tools.jobs.progress import reached
from shardline.tools.packing.fields import Fields
from shardline.tools.packing.job import Job, Packed
from shardline.tools.recoding import Recoding
from shardline.tools.resharding.order import shuffled
from shardline.tools.resharding.reshard import _journals, _sample_at
from shardline.tools.resharding.spill import Sample, Spill

_SURVEYED = 32  # rows that settle the fields' names
_MOST_TASKS, _ROWS = 1024, 4096


class Source:
    """A catalog, which each worker process opens once for all its tasks."""

    _latest: ClassVar[dict[str, Catalog]] = {}

    def __init__(self, storage: Storage, url: str, format: str, options: FormatOptions) -> None:
        self.url, self.format, self.options = url, format, dict(options or {})
        self._storage, self._token = storage, secrets.token_hex(8)
        self._own: Catalog | None = open_source(storage, url, format, options)
        self.facts = self._own.describe()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_own": None}

    @property
    def catalog(self) -> Catalog:
        if catalog := self._own or Source._latest.get(self._token):
            return catalog
        catalog = open_source(self._storage, self.url, self.format, self.options)
        if catalog.describe() != self.facts:
            raise DataError(f"{redact(self.url)} has changed since packing began. Leave it unchanged, and run again.")
        Source._latest = {self._token: catalog}
        return catalog

    def samples(self, parts: range) -> Iterator[tuple[str, Any]]:
        """Each sample after its place, for messages. Damage is raised."""
        catalog = self.catalog
        for part in parts:
            with closing(samples_of(catalog, part)) as samples:
                for key, sample in samples:
                    if isinstance(sample, DataError):
                        raise sample
                    yield f"{catalog.names[part]}, the sample {key}", sample

    def survey(self, rules: Rules) -> Fields:
        """The naming of fields that its first samples call for."""
        if not self.catalog.resumable:
            raise UsageError(f"{redact(self.url)} can be read only once, and packing needs more. Save it as a file.")
        first = islice(self.samples(range(len(self.catalog.names))), _SURVEYED)
        return Fields([sample for _, sample in first], rules.columns, redact(self.url))


def pack_data(job: Job, source: Source, rules: Rules, work: str | None, ray: bool) -> Packed:
    storage, catalog, destination = job.storage, source.catalog, job.destination
    fields = source.survey(rules)
    warn_of_splits(source.url, catalog)
    hub = _named_by_the_hub(storage, catalog.urls, fields.roles["label"]) if source.format == "parquet" else []
    given = None if rules.classes is None else labels.load(storage, rules.classes)
    reading = {
        "input": (versions(storage, list(catalog.urls)), source.format, source.facts, len(catalog.names)),
        "columns": (fields.roles, repr(sorted(source.options.items()))),
        "shrinking": job.recoding.describe(),
    }
    job.claim(reading | {"order": job.seed, "sizes": vars(job.sizing), "classes": given})
    journal = _journals(storage, destination, work, ray, reading)[0]
    destination.scratch, spill = [journal], Spill(storage, journal.folder)
    count = min(len(catalog.names), _MOST_TASKS)
    stretches = list(pairwise(len(catalog.names) * n // max(count, 1) for n in range(count + 1)))
    copy = partial(_copy, source, fields, job.recoding, spill)
    copied = list(map(unseal, journal.run(job.runner, copy, list(enumerate(stretches)), "Copying")))
    starts, offsets = (np.cumsum([0, *(result[column] for result in copied)]) for column in (0, 1))
    if not starts[-1]:
        raise DataError(f"{redact(source.url)} holds no samples.")
    places = dict(chain.from_iterable(result[3].items() for result in reversed(copied)))
    if hub and given is not None:  # The labels are the numbers of the Hub's names.
        names = {label: hub[int(label)] if label.isdigit() and int(label) < len(hub) else label for label in places}
        numbers, classes = labels.number({names[label]: place for label, place in places.items()}, given, literal=True)
        numbers = {label: numbers[name] for label, name in names.items()}
    else:
        numbers, classes = labels.number(places, given, literal=True)
    classes = classes or (hub if numbers else [])
    sample_at = partial(_sample_at, spill, starts, offsets) if job.seed is None else None
    bounds = destination.bounds(job.sizing, int(starts[-1]), int(offsets[-1]), sample_at)
    produce = partial(_produce, spill, starts, job.seed, numbers)
    tally = Counter(renamed=sum(result[2] for result in copied))
    return job.write(produce, list(pairwise(bounds)), bounds, source.format, classes, tally)


def _copy(
    source: Source, fields: Fields, recoding: Recoding, spill: Spill, task: tuple[int, tuple[int, int]]
) -> tuple[int, int, int, dict[str, str]]:
    """Copy some parts. Returns their samples, bytes and changed keys, and the place where each label first stands.

    In the copy, `cls` is the label's name, since it has no number until all are known. A key may be empty.
    """
    places, tally, parts = dict[str, str](), Counter[str](), range(*task[1])
    total = 0 if source.catalog.counts is None else int(source.catalog.counts[parts.start : parts.stop].sum())

    def samples() -> Iterator[Sample]:
        for number, (place, row) in enumerate(source.samples(parts)):
            try:
                key, label, stored = fields.of(row)
            except DataError as error:
                raise DataError(f"{place}: {error}") from None
            sample = recoding.apply({"__key__": key or place, **stored}, partial("{}, the field {}".format, place))
            sample["__key__"] = safe_key(key) if key else ""
            tally["renamed"] += sample["__key__"] != (key or "")
            if label is not None:
                places.setdefault(label, place)
                sample["cls"] = label.encode(errors="surrogatepass")
            if total and not number % 64:
                reached(number / total)
            yield sample

    return *spill.write(task[0], samples()), tally["renamed"], places


def _produce(
    spill: Spill, starts: Numbers, seed: int | None, numbers: dict[str, int], task: tuple[int, int]
) -> Iterator[Sample]:
    """The samples of one shard."""
    keys: set[str] = set()
    for start in range(*task, _ROWS):
        reached(len(keys) / (task[1] - task[0]))
        rows = np.arange(start, min(start + _ROWS, task[1]), dtype=np.int64)
        rows = rows if seed is None else shuffled(rows, int(starts[-1]), seed)
        copies = starts.searchsorted(rows, "right") - 1
        for row, sample in zip(rows.tolist(), spill.read(list(zip(copies.tolist(), (rows - starts[copies]).tolist())))):
            key = sample["__key__"] = sample["__key__"] or f"{row:09d}"
            if key in keys:
                raise DataError(f"Two samples have the key {key!r}. Name another key_column (--key-column), or none.")
            keys.add(key)
            if "cls" in sample:
                sample["cls"] = b"%d" % numbers[sample["cls"].decode(errors="surrogatepass")]
            yield sample


def _named_by_the_hub(storage: Storage, urls: Sequence[str], column: str | None) -> list[str]:
    """The classes that the files note for a column, which must be the same in all."""
    each = list(concurrently(lambda url: _noted(storage, url, column), urls if column else []))
    noted = [(url, names) for url, names in zip(urls, each) if names]
    for url, names in noted:
        if names != noted[0][1]:
            raise DataError(
                f"{redact(noted[0][0])} and {redact(url)} number their classes differently. Pack them apart."
            )
    return noted[0][1] if noted else []


def _noted(storage: Storage, url: str, column: str | None) -> list[str]:
    """The classes of a column of numbers, which the `datasets` package notes in a Parquet file's schema."""
    parquet = require("pyarrow.parquet", "parquet")
    with suppress(KeyError, TypeError, ValueError):
        noted = json.loads(parquet.read_schema(storage.file(url)).metadata[b"huggingface"])
        return [str(name) for name in noted["info"]["features"][column]["names"]]
    return []
