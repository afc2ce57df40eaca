"""One rank's side of recording an epoch. Ranks meet only through files, so none waits for another."""

from __future__ import annotations

import json
import os
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline.sources.errors import DataError, NotFoundError, UsageError
from shardline.sources.storage import Storage, join, redact
from shardline.sources.storage.urls import local_path
from shardline.sources.teacher.keys import hash_keys
from shardline.sources.teacher.layout import HEADER, VERSION, Facts, Header
from shardline.sources.teacher.parts import Parts, not_unique, write_part
from shardline.sources.teacher.store import Store, epoch_url, names_in, parts_url

_PART_BYTES = 32 << 20


class Recording:
    """Commits a rank's records in parts. The last rank to finish merges all ranks' parts into the epoch's file.

    Args:
        plan: Names how the epoch is divided. Only ranks that finish under one plan add up to a whole.
        commit_seconds: The most work that a kill may cost.

    Attributes:
        whole: Whether the epoch's file exists.
        facts: Those of what is recorded so far, if anything is.
    """

    def __init__(
        self, store: Store, epoch: int, rank: int, world_size: int, plan: str, commit_seconds: float = 60.0
    ) -> None:
        self._storage = storage = Storage(store.storage_options, None, store.transport)
        self._url, self._folder = epoch_url(store, epoch), parts_url(store, epoch)
        self._marks = [f"{plan}-{number}-of-{world_size}.done" for number in range(world_size)]
        self._mark, self._commit_seconds = self._marks[rank], commit_seconds
        self._waiting: list[tuple[list[str], NDArray[np.void], NDArray[np.uint32]]] = []
        self._waiting_bytes, self._committed_at = 0, time.monotonic()
        self._earlier: Parts | None = None
        self.facts: Facts | None = None
        try:
            self._survey()
        except BaseException:
            storage.close()
            raise

    def _survey(self) -> None:
        names = names_in(self._storage, self._folder)
        self._names = sorted(name for name in names if name.endswith(".part"))
        self.whole = self._storage.exists(self._url)
        if self._names and not self.whole:
            self._earlier = self._unless_merged(lambda: self._parts(self._names))
            self.whole = self._earlier is None
        if self.whole:
            head, size = self._storage.read(self._url, 0, HEADER), self._storage.stat(self._url).size
            self.facts = Header.read(head, size or 0, self._url).facts
        elif self._earlier:
            self.facts = self._earlier.facts
        self.finished = self.whole or self._mark in names

    def _parts(self, names: Sequence[str]) -> Parts:
        return Parts(self._storage, [join(self._folder, name) for name in names])

    def _unless_merged(self, step: Any) -> Any:
        """What `step` gives, or None if it failed because another rank has merged the parts and removed them."""
        try:
            return step()
        except (DataError, FileExistsError):
            if not self._storage.exists(self._url):
                raise
            return None

    def expect(self, facts: Facts) -> None:
        """Raise unless records with these facts can join those that are there."""
        if self.facts not in (None, facts):
            raise UsageError(
                f"{redact(self._url if self.whole else self._folder)} was recorded with {self.facts}, and this is "
                f"{facts}. Use those settings or another store, or delete it."
            )

    def lacks(self, keys: Sequence[str], seeds: NDArray[Any], checks: NDArray[np.uint32]) -> NDArray[np.bool_]:
        """Which of these samples no earlier run has committed."""
        if (earlier := self._earlier) is None:
            return np.ones(len(keys), bool)
        rows = earlier.index.find(hash_keys(keys))
        for number in np.flatnonzero((rows >= 0) & (earlier.seeds[rows] != seeds)).tolist():
            raise not_unique(keys[number])
        for number in np.flatnonzero((rows >= 0) & (earlier.checks[rows] != checks).any(1)).tolist():
            raise UsageError(
                f"The key {str(keys[number])!r} comes out differently than in the unfinished recording in "
                f"{redact(self._folder)}, so the augmentation has changed. Change it back, or delete that folder."
            )
        return rows < 0

    def add(self, facts: Facts, keys: Sequence[Any], records: NDArray[np.void], checks: NDArray[np.uint32]) -> None:
        """Take some records, and commit if it is time to."""
        self.expect(facts)
        self.facts = facts
        self._waiting.append(([str(key) for key in keys], records, checks))
        self._waiting_bytes += records.nbytes
        if self._waiting_bytes >= _PART_BYTES or time.monotonic() - self._committed_at >= self._commit_seconds:
            self.commit()

    def commit(self) -> None:
        """Make all that was added outlast a kill."""
        if self._waiting_bytes and self.facts:
            batches, records, checks = zip(*self._waiting)
            name, keys = f"{secrets.token_hex(10)}.part", [key for batch in batches for key in batch]
            url = join(self._folder, name)
            write_part(self._storage, url, self.facts, keys, np.concatenate(records), np.concatenate(checks))
            self._names.append(name)
        self._waiting, self._waiting_bytes, self._committed_at = [], 0, time.monotonic()

    def finish(self) -> None:
        """Say that this rank's share is complete. If all are, make the epoch whole."""
        if not self.finished:
            self.commit()
            with self._storage.create(join(self._folder, self._mark), overwrite=True) as file:
                file.write(json.dumps({"version": VERSION, "parts": self._names}).encode())
        self.finished, self._earlier = True, None
        if not self.whole and set(self._marks) <= set(names_in(self._storage, self._folder)):
            self._unless_merged(self._merge)
            self.whole = True
        if self.whole:
            self._remove_parts()

    def _merge(self) -> None:
        marks = (json.loads(self._storage.read(join(self._folder, mark))) for mark in self._marks)
        if not (names := sorted({name for mark in marks for name in mark["parts"]})):
            raise UsageError(f"No rank had a sample to record. Check the data, and delete {redact(self._folder)}.")
        self._parts(names).merge(self._url)

    def _remove_parts(self) -> None:
        for name in names_in(self._storage, self._folder):
            if name.endswith((".part", ".done", ".tmp")):
                with suppress(NotFoundError):
                    self._storage.remove(join(self._folder, name))
        if self._storage.is_local(self._folder):
            with suppress(OSError):
                os.rmdir(local_path(self._folder))

    def close(self) -> None:
        """Commit, and end the connections."""
        with self._storage:
            self.commit()
