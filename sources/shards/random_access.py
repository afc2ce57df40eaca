"""Samples of indexed shards by position or by key."""

from __future__ import annotations

import operator
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any, SupportsIndex

import numpy as np

from shardline.sources.errors import DataError, ShardlineWarning, UsageError
from shardline.sources.hashing import Numbers
from shardline.sources.limits import Limits
from shardline.sources.shards.background import concurrently
from shardline.sources.shards.catalog import ShardCatalog
from shardline.sources.shards.opening import open_shards
from shardline.sources.storage import Cache, Storage, Transport, Urls
from shardline.sources.storage.cache.unused import unused_caches
from shardline.sources.tar import TarOptions

_OPEN_SHARDS = 64  # are read at a time


class RandomAccess:
    """A map-style dataset over indexed, uncompressed shards: `data[position]` or `data[key]`.

    It does no I/O until it is used. It pickles, and may be shared by threads and forked workers. The first
    lookup by key reads all keys, and keeps 16 bytes for each.

    Args:
        urls: The shards, as for `sl.shards`.
        transform: Applied to each sample, a dict of bytes with `__key__` and `__url__`.
        fields: Read only these fields.
        index: Where the index lies, if not beside the shards.
        key: The rule that splits a member's name, if the index was built with one.
        storage_options: For fsspec.
        cache: A folder or a `Cache` for remote data.
        transport: How remote data is fetched.
        limits: Bounds on the input.

    Examples:
        >>> data = sl.random_access("data/train-{0000..0003}.tar")
        >>> len(data), data[70]["__key__"], data["000003"]["__key__"]
        (256, '000070', '000003')
    """

    def __init__(
        self,
        urls: Urls,
        *,
        transform: Callable[[dict[str, Any]], Any] | None = None,
        fields: Iterable[str] | None = None,
        index: bool | str | os.PathLike[str] = True,
        key: Callable[[str], tuple[str, str] | None] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        cache: Cache | str | os.PathLike[str] | None = None,
        transport: Transport | None = None,
        limits: Limits | None = None,
    ) -> None:
        limits = limits or Limits()
        wanted = None if fields is None else frozenset([fields] if isinstance(fields, str) else fields)
        self._urls = list(urls) if isinstance(urls, Iterator) else urls
        self._transform, self._index = transform, index
        self._options = TarOptions(fields=wanted, key=key, limits=limits)
        self._storage = Storage(storage_options, cache, transport, limits)
        self._opened: tuple[ShardCatalog, Numbers] | None = None
        self._lookup: tuple[Numbers, Numbers] | None = None
        self._locks: dict[int, threading.RLock] = {}

    def __getstate__(self) -> dict[str, Any]:
        import cloudpickle

        functions = cloudpickle.dumps((self._transform, self._options, self._opened))
        # A str hashes differently in another interpreter, so the lookup table stays behind.
        left = dict.fromkeys(("_transform", "_options", "_opened", "_lookup"))
        return {**self.__dict__, **left, "_locks": {}, "functions": functions}

    def __setstate__(self, state: dict[str, Any]) -> None:
        import pickle

        self.__dict__.update(state)
        self._transform, self._options, self._opened = pickle.loads(self.__dict__.pop("functions"))

    def _lock(self) -> threading.RLock:
        return self._locks.setdefault(os.getpid(), threading.RLock())  # the parent's may be held for ever

    def _open(self) -> tuple[ShardCatalog, Numbers]:
        """The catalog, and the position at which each shard begins, then the total."""
        with self._lock():
            if self._opened is None:
                catalog = open_shards(self._storage, self._urls, self._options, index=self._index)
                if catalog.counts is None or catalog.block is None:
                    raise UsageError(
                        f"Random access to {catalog.names[0]} and its fellows needs "
                        + (
                            "uncompressed shards. Decompress them: shardline reshard URLS OUT"
                            if all(catalog.indexes)
                            else "an index of every shard. Build it: shardline index URLS"
                        )
                    )
                for message in unused_caches([(self._storage, catalog.urls)]):
                    warnings.warn(message, ShardlineWarning, stacklevel=2)
                self._opened = catalog, np.concatenate([[0], np.cumsum(catalog.counts)])
            return self._opened

    def __len__(self) -> int:
        return int(self._open()[1][-1])

    def __bool__(self) -> bool:
        return True

    def _keys_by_shard(self) -> Iterator[list[str]]:
        catalog, starts = self._open()
        counts = np.diff(starts)
        return concurrently(lambda part: catalog.keys(part, np.arange(counts[part])), range(len(counts)))

    def keys(self) -> list[str]:
        """Every sample's key, by position. Only the index is read."""
        return [key for keys in self._keys_by_shard() for key in keys]

    def _locate(self, position: int) -> tuple[int, int]:
        starts = self._open()[1]
        part = int(starts.searchsorted(position, "right")) - 1
        return part, position - int(starts[part])

    def _find(self, key: str) -> list[tuple[int, int]]:
        with self._lock():
            if self._lookup is None:
                hashes = np.fromiter((hash(k) for keys in self._keys_by_shard() for k in keys), np.int64, len(self))
                order = np.argsort(hashes, kind="stable")
                self._lookup = hashes[order], order
        (hashes, order), catalog = self._lookup, self._open()[0]
        alike = order[hashes.searchsorted(hash(key)) : hashes.searchsorted(hash(key), "right")]
        places = map(self._locate, alike.tolist())
        return [(part, row) for part, row in places if catalog.keys(part, np.array([row])) == [key]]

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and bool(self._find(key))

    def _place(self, item: SupportsIndex | str) -> tuple[int, int]:
        if not isinstance(item, str):
            position, size = operator.index(item), len(self)
            if not -size <= position < size:
                raise IndexError(f"There is no sample {position:,} among {size:,}.")
            return self._locate(position % size)
        places = self._find(item)
        if not places:
            raise KeyError(item)
        if len(places) > 1:
            catalog, starts = self._open()
            where = " and ".join(f"{catalog.names[p]} (position {starts[p] + row})" for p, row in places[:3])
            raise DataError(f"The key {item!r} names {len(places)} samples, in {where}. Ask by position.")
        return places[0]

    def __getitem__(self, item: SupportsIndex | str) -> Any:
        return self.__getitems__([item])[0]

    def __getitems__(self, items: Sequence[SupportsIndex | str]) -> list[Any]:
        """Several samples, fetched concurrently. A DataLoader calls this for each batch."""
        catalog = self._open()[0]
        wanted: dict[int, list[tuple[int, int]]] = {}
        for at, (part, row) in enumerate(map(self._place, items)):
            wanted.setdefault(part, []).append((row, at))
        samples: list[Any] = [None] * len(items)
        requests = [(part, np.array(sorted(pairs))) for part, pairs in wanted.items()]
        for first in range(0, len(requests), _OPEN_SHARDS):
            wave = requests[first : first + _OPEN_SHARDS]
            with ExitStack() as stack:
                for part, pairs in wave if len(items) > 1 else ():
                    catalog.expect(part, pairs[:, 0])
                readings = [stack.enter_context(closing(catalog.read(part, p[:, 0]))) for part, p in wave]
                for reading, (_, pairs) in zip(readings, wave):
                    for at, sample in zip(pairs[:, 1].tolist(), (v for run in reading for v in run.values)):
                        if isinstance(sample, DataError):
                            raise sample
                        samples[at] = sample
        return samples if self._transform is None else [self._transform(sample) for sample in samples]

    def close(self) -> None:
        """End connections and threads. Using the dataset again opens new ones."""
        if self._opened is not None:
            self._opened[0].close()
        self._storage.close()
