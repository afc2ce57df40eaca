"""Where a teacher's outputs lie, and one epoch of them, opened for lookups."""

from __future__ import annotations

import mmap
import os
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline.sources.errors import NotFoundError, ReadError, UsageError
from shardline.sources.hashing import Numbers
from shardline.sources.storage import Cache, Storage, Transport, basename, join, redact
from shardline.sources.storage.urls import local_path
from shardline.sources.teacher.keys import KeyIndex, hash_keys
from shardline.sources.teacher.layout import HEADER, Bytes, Facts, Header


@dataclass(frozen=True)
class Records:
    """One epoch's records. Their rows are numbered through all of `files`.

    Attributes:
        name: For messages.
        checks: Each row's checksums, if the format has any.
        hint: What may have kept a key out of them.
        stored_key: From a sample's key to the one that it is stored under, if they differ.
    """

    name: str
    facts: Facts
    index: KeyIndex
    files: Sequence[Bytes]
    checks: NDArray[np.uint32] | None
    hint: str
    stored_key: Callable[[Any], Any] | None = None

    def look_up(self, keys: Sequence[Any]) -> tuple[NDArray[np.bool_], Bytes, NDArray[np.uint32]]:
        """Whether each key is there, its record as a row of bytes, and its checksums. What is absent is 0."""
        rows = self.index.find(hash_keys(map(self.stored_key, keys) if self.stored_key else keys))
        found = rows >= 0
        records = np.zeros((len(rows), self.facts.record.itemsize), np.uint8)
        bounds: Numbers = np.cumsum([0, *map(len, self.files)])
        homes = np.searchsorted(bounds, rows, "right") - 1
        for home in set(homes[found].tolist()):
            records[homes == home] = self.files[home][rows[homes == home] - bounds[home]]
        checks = np.zeros((len(rows), self.facts.checks), np.uint32)
        if self.checks is not None:
            checks[found] = self.checks[rows[found]]
        return found, records, checks


@dataclass(frozen=True, repr=False)
class Store:
    """A folder of recorded epochs. Where there is nothing to set, its path or URL will do in its place.

    Args:
        url: A path, or any fsspec URL. To be replayed, it may also be served over HTTP.
        storage_options: For fsspec.
        cache: A folder or an `sl.Cache`, so that a machine downloads a remote epoch only once.
        transport: Timeouts and credentials for remote reads.
    """

    url: str | os.PathLike[str]
    _: KW_ONLY
    storage_options: Mapping[str, Any] | None = None
    cache: Cache | str | os.PathLike[str] | None = None
    transport: Transport | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.url, (str, os.PathLike)):
            raise UsageError(f"A store is a folder's path or URL, not a {type(self.url).__name__}.")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({redact(self.url)!r})"

    def epochs(self) -> list[int]:
        """The epochs that are recorded to their end."""
        with Storage(self.storage_options, None, self.transport) as storage:
            names = names_in(storage, os.fspath(self.url))
        return sorted(int(match[1]) for name in names if (match := re.fullmatch(self._pattern(), name)))

    def _pattern(self) -> str:
        return r"epoch-(\d+)\.teacher"

    def _open(self, storage: Storage, epoch: int) -> Records:
        url = epoch_url(self, epoch)
        try:
            data = mapped(storage, url)
        except NotFoundError:
            raise self._missing(storage, epoch) from None
        header = Header.read(data[:HEADER].tobytes(), len(data), url)
        first, second, rows, checks, records = (header.array(data, name) for name in header.sections())
        hint = "Record with the same data, and without drop_last or a filter that the student lacks."
        return Records(redact(url), header.facts, KeyIndex(first, second, rows), [records], checks, hint)

    def _missing(self, storage: Storage, epoch: int) -> UsageError:
        try:
            begun, epochs = names_in(storage, parts_url(self, epoch)), self.epochs()
        except (ReadError, UsageError):  # A web server need not list its folders.
            begun, epochs = [], []
        if begun:
            return UsageError(
                f"The recording of epoch {epoch} in {self!r} is unfinished. Wait for all of its ranks, or run it "
                "again: it goes on where it stopped."
            )
        has = f", only {len(epochs)} from {epochs[0]} to {epochs[-1]}" if epochs else ""
        return UsageError(f"{self!r} has no epoch {epoch}{has}. Record it, or reuse the first n epochs with cycle=n.")


def as_store(store: Store | str | os.PathLike[str]) -> Store:
    """`store`, or the one at this path or URL."""
    return store if isinstance(store, Store) else Store(store)


def open_epoch(store: Store, epoch: int) -> Records:
    """An epoch's records. They hold no connection or thread."""
    with Storage(store.storage_options, store.cache, store.transport) as storage:
        return store._open(storage, epoch)


def epoch_url(store: Store, epoch: int) -> str:
    """The file that exists once an epoch is whole."""
    return join(os.fspath(store.url), f"epoch-{epoch:04}.teacher")


def parts_url(store: Store, epoch: int) -> str:
    """The folder in which an epoch is gathered."""
    return join(os.fspath(store.url), f"epoch-{epoch:04}.parts")


def names_in(storage: Storage, folder: str) -> list[str]:
    """The names in a folder that may not exist."""
    try:
        return [basename(url) for url in storage.listdir(folder)]
    except NotFoundError:
        return []


def mapped(storage: Storage, url: str) -> Bytes:
    """A file's bytes, paged in as they are needed. A remote one is copied to a temporary file without a name."""
    if not storage.stat(url).size and not storage.read(url, 0, 1):
        return np.empty(0, np.uint8)
    local = storage.is_local(url)
    with open(local_path(url), "rb") if local else tempfile.TemporaryFile() as file:
        if not local:
            with storage.open(url) as stream:
                while piece := stream.piece():
                    file.write(piece)
            file.flush()
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
