"""Find all that is wrong with a dataset that is not tar shards."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any

from shardline.sources.errors import DataError, NotFoundError, ReadError, StaleIndexError
from shardline.sources.formats.files import KEYS_PER_FILE
from shardline.sources.formats.mds_compressed import check_hash
from shardline.sources.formats.mds_index import Stored, list_shards
from shardline.sources.storage import Storage, redact, sibling
from shardline.tools.dataset import Dataset, Source, Stretch, reporting
from shardline.tools.findings import Finding, decoding_fault
from shardline.tools.jobs.runner import Runner
from shardline.tools.values import MEDIA, SOUNDS, binaries, fields_of, sniff

_KINDS = {"checksum": r"checksum|\bCRC\b|\bhash\b", "truncated": r"truncated|(?<!damaged or )cut short"}
_MOST_ODD = 1000

Fault = tuple[str, str, str | None, str]  # the fields of a `Finding`


def _fault(name: str, key: str | None, error: Exception) -> Fault:
    text = (
        re.sub(r"^[,:] ", "", str(error).removeprefix(name))
        if str(error).startswith((f"{name},", f"{name}:"))
        else str(error)
    )
    if isinstance(error, StaleIndexError | ReadError):
        kind = "missing" if isinstance(error, NotFoundError) else "unreadable"
        return "stale index" if isinstance(error, StaleIndexError) else kind, name, key, text
    bare = re.sub(r"'.*?'", "", text.replace(name, ""))  # names and data may hold any words
    return next((kind for kind, words in _KINDS.items() if re.search(words, bare)), "damaged"), name, key, text


def open_what_opens(source: Source) -> tuple[Dataset | None, list[Finding], list[int]]:
    """The dataset without the files that keep it from opening, their faults, and the places of the files it has."""
    try:
        return Dataset(source), [], []
    except StaleIndexError as error:
        if source.known == "nothing":
            raise
        dataset, findings, places = open_what_opens(source._replace(known="nothing"))
        return dataset, [Finding(*_fault(_first_name(source), None, error)), *findings], places
    except DataError as error:
        failure = error
    files, findings, places = _files(source), [], []
    if not files and isinstance(failure, NotFoundError):
        raise failure
    for place, url in enumerate(files):
        try:
            Dataset(source._replace(urls=[url])).close()
            places.append(place)
        except DataError as error:
            findings.append(Finding(*_fault(redact(url), None, error)))
    if not findings:  # The fault is no one file's.
        return None, [Finding(*_fault(_first_name(source), None, failure))], []
    return Dataset(source._replace(urls=[files[place] for place in places])) if places else None, findings, places


def _first_name(source: Source) -> str:
    return redact(source.storage.expand(source.urls, ("",))[0])


def _files(source: Source) -> list[str]:
    """The files that can each be opened alone."""
    storage, suffixes = source.storage, source.format.suffixes
    if source.name in ("mds", "files"):
        return []
    with suppress(NotFoundError):
        return storage.expand(source.urls, suffixes)
    below = (url for folder in storage.expand(source.urls, ("",)) for url in storage.walk(folder))
    return [url for url in below if url.lower().endswith(suffixes)]


def hash_findings(source: Source, runner: Runner) -> list[Finding]:
    """Plain MDS shards are read by range, which leaves their hashes unchecked."""
    if source.name != "mds":
        return []
    shards = list_shards(source.storage, source.urls)[1]
    tasks = [
        (sibling(index, shard.raw_data.basename), shard.raw_data) for index, shard in shards if shard.raw_data.hashes
    ]
    return [found for found in runner.map(partial(_hash_finding, source.storage), tasks, "Hashing") if found]


def _hash_finding(storage: Storage, task: tuple[str, Stored]) -> Finding | None:
    url, stored = task
    try:
        if len(data := storage.read(url, 0, stored.bytes)) == stored.bytes:  # Reading reports another size.
            check_hash(redact(url), stored, data)
    except NotFoundError:  # It is stored compressed, or reading reports it.
        pass
    except DataError as error:
        return Finding(*_fault(redact(url), None, error))
    return None


class _Media:
    """Decodes the images and sounds of successive samples."""

    def __init__(self, by_extension: bool) -> None:
        self._by_extension = by_extension
        self._known: Counter[str] = Counter()
        self._odd: dict[str, list[tuple[str, str]]] = defaultdict(list)

    def check(self, name: str, key: str, sample: Any) -> Iterator[Fault]:
        for outer, whole in fields_of(sample).items():
            for field, value in binaries(outer, whole):
                stored = isinstance(value, dict)
                data, label = (value["bytes"], str(value["path"] or "")) if stored else (value, field)
                if data is None:
                    if label:
                        yield (
                            "missing",
                            name,
                            key,
                            f"The field {field!r} has no bytes, only the path {redact(label)!r}.",
                        )
                    continue
                extension = label.lower().rpartition(".")[2]
                kinds = [label] if self._by_extension else [sniff(data) or (extension if extension in MEDIA else "")]
                if kinds == [""] and stored and "." not in label and not data.startswith(b"%PDF"):
                    kinds = ["jpg", "wav"]  # Each of these decoders goes by content.
                if kinds == [""]:
                    if len(self._odd[field]) <= _MOST_ODD and not stored:
                        self._odd[field].append((name, key))
                    continue
                self._known[field] += 1
                faults = (decoding_fault(field, "wav" if kind in SOUNDS else kind, data) for kind in kinds)
                if (first := next(faults)) and all(faults):
                    yield "undecodable", name, key, first

    def odd_ones(self) -> Iterator[Fault]:
        """Bytes of no known kind, in a column that is nearly all images or sounds."""
        for field, odd in self._odd.items():
            if len(odd) <= min(_MOST_ODD, self._known[field] // 4):
                message = f"The field {field!r} does not start as an image or a sound does, unlike in other samples."
                yield from (("undecodable", name, key, message) for name, key in odd)


def check_stretches(
    dataset: Dataset, decode: bool, places: Sequence[int], task: Sequence[Stretch]
) -> tuple[int, list[Fault]]:
    """How many samples were read, and the faults. `places` keeps keys as they are with the files that did not open."""
    catalog, media, count, faults = dataset.catalog, _Media(dataset.source.name == "files"), 0, []

    def named(key: Any) -> str:
        if places and isinstance(key, int) and (file := key // KEYS_PER_FILE) < len(places):
            key += (places[file] - file) * KEYS_PER_FILE
        return str(key)

    for stretch in reporting(task):
        name, seen, cut = catalog.names[stretch.part], 0, False
        try:
            with closing(dataset.samples(stretch)) as samples:
                for key, value in samples:
                    seen += 1
                    if isinstance(value, DataError):
                        faults.append(_fault(name, None if key is None else named(key), value))
                        cut = cut or key is None
                        continue
                    count += 1
                    if decode:
                        faults += media.check(name, named(key), value)
        except StaleIndexError as error:
            faults.append(_fault(name, None, error))
            continue
        if catalog.counts is not None and not cut:
            expected = int(catalog.counts[stretch.part]) if stretch.rows is None else len(stretch.rows)
            if seen != expected:
                faults.append(("stale index", name, None, f"It gave {seen:,} samples where {expected:,} are listed."))
    return count, [*faults, *media.odd_ones()]
