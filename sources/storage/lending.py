"""Which `Storage` a lazy file reads through. All the files of one source share one in each process."""

from __future__ import annotations

import os
import pickle
import secrets
import weakref
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from shardline.sources.errors import UsageError, cause_of
from shardline.sources.storage.settings import Cache, Transport
from shardline.sources.storage.storage import Storage
from shardline.sources.storage.urls import origin, scheme

Packed = tuple[str, bytes]
"""A name that stands for a storage in all processes, and its pickle."""

_KEPT = 32
_LARGEST_LENT = 256 << 10  # A lender's pickle goes with every task.

_packed: weakref.WeakKeyDictionary[Storage, Packed] = weakref.WeakKeyDictionary()
_by_name: weakref.WeakValueDictionary[str, Storage] = weakref.WeakValueDictionary()
# No pipeline owns these. They are kept so that their connections outlive the files that use them.
_received: deque[Storage] = deque(maxlen=_KEPT)
_by_settings: deque[tuple[Any, Storage]] = deque(maxlen=_KEPT)
_passes: weakref.WeakSet[Any] = weakref.WeakSet()
os.register_at_fork(after_in_child=_passes.clear)


def pack(storage: Storage) -> Packed:
    """The storage in the form in which it goes to another process, with its credentials."""
    if storage not in _packed:
        import cloudpickle

        try:
            packed = secrets.token_hex(8), cloudpickle.dumps(storage)
        except Exception as error:
            raise UsageError(
                f"A lazy file cannot go to another process with its storage_options and transport ({cause_of(error)}). "
                "Keep locks and connections out of those, and out of the function given as refresh="
            ) from error
        _by_name[_packed.setdefault(storage, packed)[0]] = storage
    return _packed[storage]


def unpack(packed: Packed) -> Storage:
    """This process's copy of a storage, or the storage itself if it has come home."""
    if (storage := _by_name.get(packed[0])) is None:
        storage = _by_name.setdefault(packed[0], pickle.loads(packed[1]))
        _packed[storage] = packed
        _received.append(storage)
    return storage


def with_settings(
    options: Mapping[str, Any] | None, cache: Cache | str | os.PathLike[str] | None, transport: Transport | None
) -> Storage:
    """The storage of the files that users make with these settings."""
    settings = dict(options) if isinstance(options, Mapping) else options, cache, transport
    for own, storage in list(_by_settings):
        if own == settings:
            return storage
    _by_settings.append((settings, storage := Storage(*settings)))
    return storage


def unowned() -> list[Storage]:
    """The storages that no pipeline closes, and that would otherwise hold to a file's first version for ever."""
    return [*_received, *(storage for _, storage in list(_by_settings))]


def begin_pass(reader: Any) -> None:
    """From now on, and while `reader` lives or until its `end_pass`, a URL's size is asked for only once."""
    for storage in unowned():
        storage.forget_versions()
    _passes.add(reader)


def end_pass(reader: Any) -> None:
    """Undo `begin_pass`."""
    _passes.discard(reader)


def in_pass() -> bool:
    """Whether what a storage has seen may be trusted. At other times nothing would ever make it forget."""
    return bool(_passes)


def take_traffic() -> dict[str, Counter[str]]:
    """In a worker process: what its copies have counted since the last call, for `add_traffic`."""
    traffic = {}
    for storage in list(_received):
        if storage.counters:
            traffic[_packed[storage][0]] = storage.counters.copy()
            storage.counters.clear()
    return traffic


def add_traffic(traffic: Mapping[str, Counter[str]]) -> None:
    """Count a worker's reads for the storages that it has copies of."""
    for name, counts in traffic.items():
        if (storage := _by_name.get(name)) is not None:
            storage.count(counts)


def _hosts(url: str) -> str:
    """The host or bucket. A chain has one in each link."""
    return "::".join(origin(link) or link for link in url.split("::")) if scheme(url) == "chain" else origin(url)


class Lenders:
    """A pipeline's storages, by the host or bucket that each reads. So no credential is lent to another host."""

    def __init__(self, pairs: Iterable[tuple[str, Storage]] = ()) -> None:
        self._storages = {_hosts(url): storage for url, storage in reversed(list(pairs))}
        self._sent: dict[str, Packed] | None = None

    def get(self, url: str) -> Storage | None:
        """The storage of the first source that lies where `url` does."""
        place = _hosts(url)
        if place not in self._storages and self._sent and place in self._sent:
            return unpack(self._sent[place])
        return self._storages.get(place)

    def __getstate__(self) -> dict[str, Any]:
        if self._sent is None:
            sent = {}
            for place, storage in self._storages.items():
                with suppress(UsageError):  # Most pipelines make no lazy file, and must not fail or slow down for it.
                    if len((packed := pack(storage))[1]) <= _LARGEST_LENT:
                        sent[place] = packed
            self._sent = sent
        return {"_storages": {}, "_sent": self._sent}
