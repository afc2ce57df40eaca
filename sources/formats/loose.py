"""Loose files as a source: the samples that `pack` would store, read where they lie."""

from __future__ import annotations

import gc
import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardline.sources.catalog import Catalog, Known, Reading, Run
from shardline.sources.errors import DataError, NotFoundError, UsageError
from shardline.sources.extras import require
from shardline.sources.formats.base import Format
from shardline.sources.hashing import Numbers, digest
from shardline.sources.lazy_fields import LazyFields
from shardline.sources.loose.fetching import Fetches
from shardline.sources.loose.finding import Rules, Samples
from shardline.sources.loose.naming import UNKNOWN, Stored, place, spellings
from shardline.sources.shards.background import concurrently
from shardline.sources.storage import Storage, Urls, redact, sibling

_PROBES = 16  # files whose sizes stand for those of all
_PLANNED_AT_ONCE, _MANY = 1024, 100_000
_RUN_BYTES, _REMOTE_RUN = 1 << 20, 16
_REFERENCE_BYTES = 400  # what a lazy file takes in memory


@dataclass(frozen=True, kw_only=True)
class LooseFiles(Rules, Format):
    """The samples that `shardline pack` would store for a folder, a bucket's prefix, a listing or a zip.

    Each is a dict of bytes, with `cls` if it has a label. They are counted, and shuffled one by one. Remote files are
    fetched as many at a time as the transport has connections. `sl.tools.classes` gives the names of the classes.

    Args:
        urls: One folder, CSV, JSON Lines or Parquet listing, or file that ends in .zip.
        layout: "classes" for a class in each subfolder, "stems" for files that share a stem, or "listing". By default
            it is told from the source.
        compound: Extensions that hold a dot, such as "seg.png". Other dots belong to the stem.
        classes: The class names in the order of their numbers, or a file of them. By default those found, sorted.
        root: The folder that a listing's paths start from, if not its own, or the folder to read within a zip.
        files: The listing's columns that name files.
        label_column: Its column for the `cls` field.
        text_column: Its column for the `txt` field.
        key_column: Its column of keys.
        lazy: Give these fields' files, by the field's name or last extension, as an `sl.LazyFile`, of which a decoder
            reads only what it needs. In a zip they must be stored without compression.
        options: As for `sl.lines`.

    >>> import pathlib
    >>> for name in ("pets/cat/1.txt", "pets/dog/1.txt"):
    ...     pathlib.Path(name).parent.mkdir(parents=True)
    ...     _ = pathlib.Path(name).write_text(name)
    >>> list(sl.files("pets").decode().to_tuple("__key__", "txt", "cls"))
    [('cat/1', 'pets/cat/1.txt', 0), ('dog/1', 'pets/dog/1.txt', 1)]
    """

    lazy: Collection[str] | None = None

    suffixes = (".zip",)

    def __post_init__(self) -> None:
        super().__post_init__()
        LazyFields.of(self.lazy)

    def open(self, storage: Storage, urls: Urls, known: Known | None) -> LooseCatalog:
        sources = [urls] if isinstance(urls, str | os.PathLike) else list(urls)
        if len(sources) != 1:
            raise UsageError(
                f"sl.files takes one folder, listing or zip, not {len(sources)}. Make a source of each with the same "
                "classes=, and join them with sl.mix."
            )
        source = os.fspath(sources[0])
        samples = Samples(storage, source, self)
        if len(samples) > _MANY:
            gc.collect()  # Python's spare tuples lie all over the listing's memory, and would keep it from the system.
        return LooseCatalog(storage, source, samples, LazyFields.of(self.lazy))


class LooseCatalog(Catalog):
    """One part, whose rows are the samples in the order of their paths or of the listing."""

    block, scatters = 1, True

    def __init__(self, storage: Storage, source: str, samples: Samples, lazy: LazyFields) -> None:
        self._storage, self._source, self._samples, self._lazy = storage, redact(source), samples, lazy
        if lazy:
            some = map(samples.fields, range(0, len(samples), len(samples) // _PLANNED_AT_ONCE + 1))
            named = {name for fields in some for name, file in fields.items() if not isinstance(file, bytes)}
            lazy.warn_if_unmatched(named, self._source)
        self.names, self.urls, self.counts = [self._source], [source], np.array([len(samples)], np.int64)
        self.resumable = storage.seekable(source)
        rows = sorted({len(samples) * number // _PROBES for number in range(_PROBES)})
        probed = [(n, file) for row in rows for n, file in samples.fields(row).items() if not isinstance(file, bytes)]
        files = [file for _, file in probed]
        is_listed = all(file.size != UNKNOWN for file in files)
        self._sizes = [file.size for file in files] if is_listed else list(concurrently(self._size, files))
        if files and max(self._sizes) == UNKNOWN:
            raise DataError(
                f"{self._source}: {place(files[0])} does not exist, nor do the others that were tried. Correct the "
                "paths, or name the files' folder with root=."
            )
        loaded = [size for size, (name, _) in zip(self._sizes, probed) if name not in lazy]
        self._guess = max(2 * max(loaded, default=0), 256 << 10)
        self.nbytes = max(samples.nbytes, 0 if is_listed else sum(self._sizes) * len(samples) // len(rows), 1)
        remote = next((file.url for file in files if not storage.is_direct(file.url)), None)
        if remote and storage.is_direct(source):  # the engine reads ahead only where a part's name is remote
            self.names = [redact(sibling(remote, ""))]
        self._run_length = _REMOTE_RUN if remote else _PLANNED_AT_ONCE
        self._fetches: dict[int, Fetches] = {}  # by process, since a forked child must leave its parent's alone

    def _size(self, file: Stored) -> int:
        if file.size != UNKNOWN:
            return file.size
        for url in spellings(file.url):
            with suppress(NotFoundError):
                return self._storage.stat(url).size or 0
        return UNKNOWN

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_fetches": {}}

    def describe(self) -> dict[str, Any]:
        samples = self._samples
        return {"format": "files", "samples": len(samples), "names": samples.digest, "sizes": digest(self._sizes)}

    def keys(self, part: int, rows: Numbers) -> list[Any]:
        return [self._samples.keys[row] for row in rows.tolist()]

    def column_names(self) -> list[str]:
        return ["cls"] if self._samples.is_labelled.any() else []

    def column(self, name: str, parts: range) -> Any:
        pyarrow, samples = require("pyarrow", "parquet"), self._samples
        return pyarrow.chunked_array(
            [pyarrow.array(samples.numbers, mask=~samples.is_labelled) for _ in parts], "int64"
        )

    def read(self, part: int, rows: Numbers) -> Reading:
        fetches = self._fetches.setdefault(os.getpid(), Fetches(self._storage, self._guess, self._lazy))
        begun: list[Any] = []

        def begin(start: int) -> None:
            planned = [self._samples.fields(row) for row in rows[start : start + _PLANNED_AT_ONCE].tolist()]
            begun.append((planned, fetches.begin(planned)))

        def runs() -> Iterator[Run]:
            for start in range(0, len(rows), _PLANNED_AT_ONCE):
                begin(start + _PLANNED_AT_ONCE)
                yield from self._runs(
                    fetches.loaded(*begun[0]), self.keys(part, rows[start : start + _PLANNED_AT_ONCE])
                )
                fetches.end(begun.pop(0)[1])

        def close() -> None:
            while begun:
                fetches.end(begun.pop()[1])

        begin(0)
        return Reading(runs(), close)

    def _runs(self, loaded: Iterator[dict[str, Any] | DataError], keys: list[str]) -> Iterator[Run]:
        values: list[Any] = []
        nbytes, damaged = 0, False
        for done, (key, fields) in enumerate(zip(keys, loaded), 1):
            if isinstance(fields, DataError):
                values.append(fields)
                damaged = True
            else:
                values.append({"__key__": key, "__url__": self._source, **fields})
                nbytes += sum(
                    [len(value) if isinstance(value, bytes) else _REFERENCE_BYTES for value in fields.values()]
                )
            if nbytes >= _RUN_BYTES or len(values) >= self._run_length or done == len(keys):
                yield Run(values, keys[done - len(values) : done], nbytes, (), damaged)
                values, nbytes, damaged = [], 0, False
